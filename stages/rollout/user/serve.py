"""A `RolloutServer` runs in a rollout's process, where it loads the user's code and answers `UserProcess`."""

import os
import sys
import traceback
from contextlib import nullcontext
from typing import Any

from conf.errors import Refusal
from conf.redaction import Redactor
from conf.schema.rollout import RolloutConfig
from stages.processes.failures import shortened
from stages.processes.forking import Imports
from stages.processes.session import Channel
from stages.rollout.user.loading import Loaded, load, own_packages
from stages.rollout.user.program import Program, bounded, trouble_of
from stages.rollout.user.seeding import seeded


class RolloutServer:
    def __init__(self, settings: RolloutConfig, seed: int, secrets: dict[str, str], hidden: dict[str, str]) -> None:
        self._settings, self._seed, self._redactor = settings, seed, Redactor(secrets)
        self._program = Program(self._code, settings, self._redactor, for_the_policy=Redactor(hidden))
        self._loaded: Loaded | Refusal | None = None  # None if each session imports the code
        self._imports: Imports | None = None
        self.own_packages = own_packages(settings)
        self._redactor.scrub_output()
        # With an OPENAI_API_KEY at hand, openai-agents would upload each rollout to OpenAI as a trace.
        os.environ.setdefault("OPENAI_AGENTS_DISABLE_TRACING", "1")

    def preload(self) -> bool:
        self._loaded = self._load()
        return not isinstance(self._loaded, Refusal)

    def before_forking(self, imports: Imports | None) -> None:
        self._imports = imports
        self._program.generators.find()

    def serve(self, channel: Channel) -> None:
        while True:
            channel.send(self._answer(*channel.receive()))

    def _load(self) -> Loaded | Refusal:
        """Import the code with seeded generators, so that a module draws the same numbers in every process."""
        try:
            with seeded(self._seed), self._imports.as_at_first() if self._imports else nullcontext():
                return load(self._settings)
        except Refusal as refusal:
            return refusal
        except BaseException as error:
            return Refusal(f"The code of `rollout` failed as it was imported: {type(error).__name__}: {error}")

    def _code(self) -> tuple[Loaded, str]:
        """Return the user's code, and why it could not be imported before the fork, if it could not."""
        loaded = self._loaded or self._load()
        if isinstance(loaded, Refusal):
            raise loaded
        if not self._loaded:
            self._program.generators.find()
        return loaded, self._imports.reason if self._imports else ""

    def _answer(self, method: str, arguments: tuple[Any, ...]) -> dict[str, Any]:
        scrub = self._redactor.scrub  # before a cut can part a secret
        try:
            return {"value": getattr(self._program, method)(*arguments)}
        except Refusal as refusal:
            message = shortened(scrub(str(refusal)))
            return {"error": message, "summary": message, "trouble": None}
        except BaseException as error:  # a tool may call `exit`
            trace = shortened(scrub(traceback.format_exc()))
            print(trace, file=sys.stderr)
            summary = bounded(scrub(str(error)) or type(error).__name__, self._settings.max_result_chars)
            return {"error": trace, "summary": summary, "trouble": trouble_of(error)}
