"""`Metadata` is what a run's `run.json` holds. `flows/store/upgrade.py` reads it, from any release."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, TypedDict

from conf.keys import with_settings
from conf.redaction import REDACTED
from conf.schema import Config
from conf.schema.setting import values_of

FORMAT_VERSION = 1
SETTINGS_VERSION = 4  # it rises when a setting's default changes
STORED_AS_NULL = ("finished", "chat_template")  # earlier releases take any other key that is there for one with a value
EDITED = " edited"  # how a note on the user's code ends
LONGEST_SHOWN = 200  # characters of a value, which may be a whole rubric


@dataclass(frozen=True)
class RunChange:
    """A `RunChange` is what a resume or a fork has changed in a run, from one episode on."""

    episode: int  # the first episode that it holds for
    settings: dict[str, Sequence[Any]] = field(default_factory=dict)  # each key's value before and after
    notes: list[str] = field(default_factory=list)  # what no setting shows, such as an edited file
    linked: list[str] = field(default_factory=list)  # the keys of `settings` that only followed another setting
    # For each setting that names an update's code: the copy of that code as it was, relative to the run directory.
    earlier_code: dict[str, str] = field(default_factory=dict)

    def describe(self) -> str:
        settings = [
            f"{key}: {_shown(before)} -> {_shown(after)}"
            for key, (before, after) in self.settings.items()
            if key not in self.linked and before != after
        ]
        return "; ".join([*settings, *self.notes])


@dataclass(frozen=True)
class Rollback:
    """A `Rollback` took a run from a collapse back to an earlier episode. Its new settings are a `RunChange`."""

    episode: int  # the last one before it
    to: int  # the last one that stayed
    rates: dict[str, Sequence[Any]]  # each learning rate's key, with its value before and after

    def describe(self) -> str:
        place = f"episode {self.to}" if self.to else "the start"
        return f"Rolled back from episode {self.episode} to {place}, with {RunChange(0, self.rates).describe()}."


class Revision(TypedDict):
    asked: str | None  # `models.NAME.revision`
    commit: str


@dataclass(frozen=True)
class Pins:
    """`Pins` fix for a whole run what could change under it."""

    chat_template: str | None = None  # the text of `data.chat_template`
    template_time: str | None = None  # None only if nothing is pinned yet
    revisions: dict[str, Revision] = field(default_factory=dict)  # of the models from the hub
    first_paths: dict[str, str] | None = None  # each model's `ModelSpec.seed_name`
    chats: dict[str, str] = field(default_factory=dict)  # digests of what the data's fingerprints leave out


@dataclass(frozen=True)
class Metadata:
    format: int = FORMAT_VERSION
    settings: str | None = None  # the text of `config.yaml`
    settings_version: int | None = None  # of that text. None stands for version 1
    first_settings_version: int = SETTINGS_VERSION  # whose defaults the run began with. A fork has its parent's
    models: dict[str, str] = field(default_factory=dict)  # each model's `identity_of`
    data: dict[str, str] = field(default_factory=dict)  # each data set's fingerprint, by its key under `runtime`
    rows: int | None = None  # of the training data
    images: bool = False  # whether the models were loaded for images
    code: dict[str, str] = field(default_factory=dict)  # the checksum of each file in `code/`
    pinned: Pins = field(default_factory=Pins)
    layout: dict[str, Any] | None = None  # the settings that `plan.search` chose
    calibration: dict[str, Any] | None = None  # what `plan.calibrate_from` found

    changes: list[RunChange] = field(default_factory=list)  # in the order in which they were made
    rollbacks: list[Rollback] = field(default_factory=list)  # its own, and none of a parent's
    rescaled: list[int] = field(default_factory=list)  # the episodes from which evaluations measure something else
    rescored: list[int] = field(default_factory=list)  # the episodes from which waiting groups are scored again
    evaluated_since: int = 0  # earlier evaluations had other stages or rows
    first_position: int = 0  # of a fork's first prompt in the stream
    substitutes: list[Any] = field(default_factory=list)  # the items of `PromptStream.substitutes`, each as a list
    forking: bool = False  # True while a fork copies its parent's checkpoint

    baseline: dict[str, Any] | None = None  # the metrics of the evaluation before training
    export: list[str] = field(default_factory=list)  # see `export_settings`
    export_files: dict[str, str | None] | None = None  # the checksum of each file that the run wrote to `export/`
    finished: int | None = None  # the last episode, once the run is finished
    wandb_id: str | None = None
    other_keys: dict[str, Any] = field(default_factory=dict)  # of another release, which are stored again as they are

    def as_json(self) -> dict[str, Any]:
        def stored(fields: list[tuple[str, Any]]) -> dict[str, Any]:
            return {name: value for name, value in fields if value is not None or name in STORED_AS_NULL}

        content = asdict(self, dict_factory=stored)
        return content.pop("other_keys") | content

    def rollback_that_undid(self, episode: int, rollbacks_before: int) -> Rollback | None:
        """Return the rollback that undid the `episode` which the run trained after `rollbacks_before` others."""
        return next((rollback for rollback in self.rollbacks[rollbacks_before:] if rollback.to < episode), None)

    def without_models(self, keys: Iterable[str]) -> "Metadata":
        """Return the metadata without the identity and the commit of each model whose `path` is among `keys`."""
        names = {key.split(".")[1] for key in keys if key.endswith(".path")}
        revisions = {name: revision for name, revision in self.pinned.revisions.items() if name not in names}
        models = {name: identity for name, identity in self.models.items() if name not in names}
        return replace(self, models=models, pinned=replace(self.pinned, revisions=revisions))


def config_at(newest: Config, changes: Sequence[RunChange], episode: int) -> Config:
    """Return the settings that were in force in `episode`."""
    later = [change for change in changes if change.episode > episode and change.settings]
    if not later:
        return newest
    earlier = {key: before for change in reversed(later) for key, (before, _) in change.settings.items()}
    values = values_of(newest)
    config = with_settings(newest, {key: _with_secrets(value, values.get(key)) for key, value in earlier.items()})
    evaluation = {name: stage for name, stage in config.workflow.eval.items() if stage.op}  # the others came later
    return replace(config, workflow=replace(config.workflow, eval=evaluation))


def _with_secrets(earlier: Any, newest: Any) -> Any:
    """Return a setting's earlier value, with the secrets that its newest value still has in the same places."""
    if isinstance(earlier, dict) and isinstance(newest, dict):
        return {name: _with_secrets(item, newest.get(name)) for name, item in earlier.items()}
    if isinstance(earlier, list) and isinstance(newest, list):
        return [*map(_with_secrets, earlier, newest), *earlier[len(newest) :]]
    if isinstance(earlier, str) and isinstance(newest, str) and REDACTED in earlier:
        pattern = ".+".join(map(re.escape, earlier.split(REDACTED)))
        if re.fullmatch(pattern, newest, re.DOTALL):
            return newest
    return earlier


def _shown(value: Any) -> str:
    is_plain = isinstance(value, str) and value and value.isprintable()
    text: str = value if is_plain else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= LONGEST_SHOWN else f"{text[: LONGEST_SHOWN // 2]}...{text[-LONGEST_SHOWN // 2 :]}"
