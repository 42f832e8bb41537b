"""How a launch's settings differ from those of the work that it continues, and which differences are refused."""

import os
import shlex
from dataclasses import replace
from typing import Any

from conf.errors import Refusal
from conf.from_python import CODE_KEY
from conf.schema import Config, ModelConfig
from conf.schema.setting import walk
from conf.schema.workflow import StageConfig
from conf.steering import NOTED, Topic, topic_of
from flows.plan.types import Plan
from flows.store.continuity import NO_WEIGHTS, StoredRun, model_identities

OF_THE_FORK = ("runtime.fork_from", "runtime.fork_episode")


class Differences:
    def __init__(self, stored: StoredRun, config: Config, plan: Plan) -> None:
        self._stored, self._config, self._plan = stored, config, plan
        self.values = _compare(stored, config, plan)
        for key in OF_THE_FORK if stored.fork else ():
            self.values.pop(key, None)

    @property
    def steered(self) -> list[str]:
        """Those that change what is computed. The user's own come first, since a message names the first."""
        return sorted((key for key in self.values if not NOTED.fullmatch(key)), key=self.is_linked)

    def is_linked(self, key: str) -> bool:
        return self._config.workflow.links.get(key) in self.values

    def refuse_what_may_not_change(self, allowed: bool) -> None:
        for key in self.steered:
            if topic_of(key) == "optimizer":
                self._require_a_trainer(key)
        topics = {key: self._topic(key) for key in self.steered}
        fixed = [key for key, topic in topics.items() if topic is None]
        for_a_fork = [key for key, topic in topics.items() if topic == "data" and not self._stored.fork]
        path = shlex.quote(str(self._stored.directory.path))
        if fixed:
            keys = [*fixed, *for_a_fork]
            advice = "Go on without these changes, or start a new run in another runtime.output_dir."
        elif for_a_fork:
            keys, advice = for_a_fork, f"A fork may change these: python -m flows.fork {path} NEW_DIR KEY=VALUE"
        elif topics and not allowed:
            keys = [key for key in topics if not self.is_linked(key)]
            advice = (
                f"To go on with them: python -m flows.resume {path} KEY=VALUE, or add runtime.allow_changes=true.\n"
                "For a new run, choose another runtime.output_dir."
            )
        else:
            return
        problem = f"'{self._stored.directory.path}' holds a run whose stored work would mean something else with:"
        raise Refusal("\n".join([problem, *(self._line(key) for key in keys[:10]), advice]))

    def _topic(self, key: str) -> Topic | None:
        """Of a model's own settings, it depends on what the model is for."""
        topic, name = topic_of(key), key.split(".")[1]
        if not key.startswith("models.") or topic == "optimizer":
            return topic
        placed, was_used = self._plan.models.get(name), name in self._stored.metadata.models
        if placed and (placed.spec.trains or placed.spec.source or placed.spec.generates):
            return None
        if not placed or not was_used or not placed.spec.gets_tokens:
            return "rewards"
        return topic and "data"  # a reference or a teacher

    def _require_a_trainer(self, key: str) -> None:
        name = key.split(".")[1]
        trainers = [other for other, placed in self._plan.models.items() if placed.spec.trains]
        if name not in trainers:
            meant = self._config.workflow.sync.get(name) or next(iter(trainers), None)
            advice = f" Set {key.replace(name, meant, 1)}." if meant else ""
            raise Refusal(f"{key} would do nothing: '{name}' is not trained in this workflow.{advice}")

    def _line(self, key: str) -> str:
        before, after = self.values[key]
        if self.has_other_weights(key):
            after = "other weights than the run began with"
        elif before == after:
            return f"  {key.removesuffix('.path')}: a model in place of a function or service, or the reverse"
        return f"  {key}: {before!r} -> {after!r}"

    def has_other_weights(self, key: str) -> bool:
        """At the same path."""
        (before, after), name = self.values[key], key.split(".")[1]
        had_weights = self._stored.metadata.models.get(name) != NO_WEIGHTS
        return before == after and had_weights and bool(self._plan.models[name].slots)


def _compare(stored: StoredRun, config: Config, plan: Plan) -> dict[str, tuple[Any, Any]]:
    """The settings that change what is computed, each before and after. Other weights at one path count too."""
    before, now = _values(stored.config, config), _values(config, stored.config)
    was = stored.metadata.models
    unused = tuple(f"models.{name}." for name in config.models if name not in {*plan.models, *was})
    found = {
        key: (before[key], now[key])
        for key in now
        if not key.startswith(unused) and _wherever_it_lies(key, before[key]) != _wherever_it_lies(key, now[key])
    }
    for name, identity in model_identities(plan).items():
        key = f"models.{name}.path"
        earlier = was.get(name, identity)
        if was.get(name) == identity:  # it has only moved, or is not used
            found.pop(key, None)
        elif earlier != identity and (identity != now[key] or earlier == NO_WEIGHTS):
            found[key] = before[key], now[key]
    return found


def _values(config: Config, other: Config) -> dict[str, Any]:
    """A model or stage that only `other` has counts with its defaults."""
    workflow = replace(
        config.workflow,
        stages={name: StageConfig() for name in other.workflow.stages} | config.workflow.stages,
        eval={name: StageConfig() for name in other.workflow.eval} | config.workflow.eval,
    )
    padded = replace(config, workflow=workflow, models={name: ModelConfig() for name in other.models} | config.models)
    return {key: value for key, value, rules in walk(padded) if not rules.changeable or NOTED.fullmatch(key)}


def _wherever_it_lies(key: str, value: Any) -> Any:
    """A file of code may move."""
    if not (CODE_KEY.fullmatch(key) and value):
        return value
    return list(map(os.path.basename, value)) if isinstance(value, list) else os.path.basename(value)
