"""The files of one run, and who may write them."""

import json
import logging
import os
import shutil
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from conf.errors import Refusal
from conf.schema import Config
from conf.secrets import public_settings
from flows.store import durable
from flows.store.checkpoints import Checkpoints
from flows.store.journal import Journal

FORMAT_VERSION = 1
OUR_NAMES = (
    *("config.yaml", "plan.json", "metrics.jsonl", "steps.jsonl", "report.html"),
    *("journal", "checkpoints", "export", "samples", "code", "profiles"),
)
log = logging.getLogger("rota")


class RunDirectory:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().absolute()
        self.journal = Journal(self.path / "journal")
        self.checkpoints = Checkpoints(self.path / "checkpoints")
        self.metrics = durable.JsonLines(self.path / "metrics.jsonl")
        self.steps = durable.JsonLines(self.path / "steps.jsonl", durable=False)
        self.export = self.path / "export"

    @property
    def exists(self) -> bool:
        return (self.path / "run.json").is_file() and (self.path / "config.yaml").is_file()

    @property
    def has_work(self) -> bool:
        return any(self.journal.folder.glob("*/*.safetensors")) or self.metrics.path.exists()

    def require(self) -> None:
        if not self.exists:
            raise Refusal(f"'{self.path}' is not a run directory: it lacks run.json or config.yaml.")

    def require_free(self) -> None:
        """Refuses a folder whose files a new run would overwrite."""
        if self.path.exists() and not self.path.is_dir():
            raise Refusal(f"runtime.output_dir is '{self.path}', which is a file. Name a folder.")
        taken = [name for name in OUR_NAMES if (self.path / name).exists()]
        if taken and not (self.path / "run.json").exists():
            raise Refusal(
                f"'{self.path}' is not a run directory, but it holds {', '.join(taken)}, which a run would "
                "overwrite. Choose another runtime.output_dir."
            )

    def facts(self) -> dict[str, Any]:
        """`run.json`: the format, the data's fingerprints, and once it is finished, at which episode."""
        facts = self._read("run.json", json.loads) if (self.path / "run.json").exists() else {}
        if facts.get("format", FORMAT_VERSION) > FORMAT_VERSION:
            raise Refusal(f"'{self.path}' has format {facts['format']}, which is newer than this Rota. Upgrade Rota.")
        return facts

    def record_facts(self, **facts: Any) -> None:
        durable.write_json(self.path / "run.json", {**self.facts(), "format": FORMAT_VERSION, **facts})

    def settings(self) -> dict[str, Any]:
        return self._read("config.yaml", yaml.safe_load)

    def record_settings(self, config: Config) -> None:
        text = yaml.safe_dump(public_settings(config), sort_keys=False, allow_unicode=True)
        durable.write_file(self.path / "config.yaml", text)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The kernel holds the lock, so it ends with its owner however that ends."""
        lock = FileLock(self.path / ".lock", thread_local=False)
        try:
            durable.make_folder(self.path)
            lock.acquire(timeout=1)
        except Timeout:
            owner = "another process"
            with suppress(OSError):
                owner = (self.path / ".owner").read_text()
            raise Refusal(f"'{self.path}' is in use by {owner}. Stop that run, or choose another folder.") from None
        except OSError as error:
            raise Refusal(f"The run directory '{self.path}' cannot be written: {error.strerror}.") from error
        try:
            durable.write_file(self.path / ".owner", f"process {os.getpid()} on {socket.gethostname()}")
            self._clear_leftovers()
            yield
        finally:
            lock.release()

    def drop_what_cannot_be_replayed(self, restored: int) -> None:
        """After a gap in the journal, later episodes came from weights that can no longer be had."""
        rows, journalled = self.metrics.read(), self.journal.episodes()
        gap = next((row["episode"] for row in rows[restored:] if row["episode"] not in journalled), None)
        if gap is None:
            return
        aside = self.path / f"superseded-{time.time_ns()}"
        log.warning("No checkpoint or journal holds episode %d, so the run goes on from there. See %s.", gap, aside)
        durable.write_file(aside / self.metrics.path.name, self.metrics.path.read_bytes())
        for episode in (episode for episode in journalled if episode > gap):
            durable.rename(self.journal.path(episode), aside / f"journal-{episode:06d}")
        durable.write_file(self.metrics.path, "".join(json.dumps(row) + "\n" for row in rows[: gap - 1]))

    def replace_export(self, aside: Path) -> None:
        for file in aside.iterdir():
            durable.sync(file)
        durable.remove_folder(self.export)
        durable.rename(aside, self.export)

    def _clear_leftovers(self) -> None:
        for folder in (self.path, self.checkpoints.folder, self.journal.folder):
            for leftover in folder.glob(f"*{durable.ASIDE}"):
                if folder != self.path or leftover.name.startswith(("export.", "sync.")):
                    shutil.rmtree(leftover, ignore_errors=True)

    def _read(self, name: str, parse: Any) -> dict[str, Any]:
        try:
            content = parse((self.path / name).read_bytes())
        except (OSError, ValueError, yaml.YAMLError) as error:
            raise Refusal(f"'{self.path / name}' cannot be read: {error}") from error
        if not isinstance(content, dict):
            raise Refusal(f"'{self.path / name}' is damaged: it does not hold a mapping.")
        return content
