"""`Metadata` is what a run's `run.json` holds. `flows/store/upgrade.py` reads it, from any release."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from typing import Any, TypedDict

from flows.store.changes import RunChange

FORMAT_VERSION = 1
SETTINGS_VERSION = 2  # it rises when a setting's default changes
STORED_AS_NULL = ("finished", "chat_template")  # earlier releases take any other key that is there for one with a value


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
    code: dict[str, str] = field(default_factory=dict)  # the checksum of each file in `code/`
    pinned: Pins = field(default_factory=Pins)
    layout: dict[str, Any] | None = None  # the settings that `plan.search` chose
    calibration: dict[str, Any] | None = None  # what `plan.calibrate_from` found

    changes: list[RunChange] = field(default_factory=list)  # in the order in which they were made
    rescaled: list[int] = field(default_factory=list)  # the episodes from which evaluations measure something else
    rescored: list[int] = field(default_factory=list)  # the episodes from which waiting groups are scored again
    evaluated_since: int = 0  # earlier evaluations had other stages or rows
    first_position: int = 0  # of a fork's first prompt in the stream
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

    def without_models(self, keys: Iterable[str]) -> "Metadata":
        """Return the metadata without the identity and the commit of each model whose `path` is among `keys`."""
        names = {key.split(".")[1] for key in keys if key.endswith(".path")}
        revisions = {name: revision for name, revision in self.pinned.revisions.items() if name not in names}
        models = {name: identity for name, identity in self.models.items() if name not in names}
        return replace(self, models=models, pinned=replace(self.pinned, revisions=revisions))
