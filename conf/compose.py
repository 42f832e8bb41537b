"""Has Hydra compose Rota's files with the user's. It leaves Hydra's own state alone, so a Hydra program may call it."""

import re
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_search_path_impl import ConfigSearchPathImpl
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.sources_registry import SourcesRegistry
from hydra.core.config_store import ConfigStore
from hydra.core.plugins import Plugins
from hydra.core.utils import setup_globals
from hydra.errors import ConfigCompositionException
from hydra.plugins.config_source import ConfigResult
from hydra.types import RunMode
from omegaconf import OmegaConf

from conf.catalog import CONF_DIR
from conf.errors import Refusal, suggest
from conf.experiment_data import marked
from conf.links import with_links
from conf.overrides import Override, quoted
from conf.user_files import GROUPS, PRIMARY, PrimaryFile, UserFiles, is_yaml, yaml_file

DEFAULT_WORKFLOW = "ppo"
ENTRY, BASE = "rota_entry", "rota_base"  # names that neither a user's file nor a host program's schema has
GROUP_KEY = re.compile(r"(?P<group>[\w-]+(/[\w-]+)*)(@[\w.]+)?")


@dataclass(frozen=True)
class Sources:
    """The user's own files, by the names of Hydra's flags."""

    config_dir: str | None = None
    config_path: str | None = None
    config_name: str | None = None

    def check(self) -> None:
        for flag, folder in (("--config-dir", self.config_dir), ("--config-path", self.config_path)):
            if folder and not Path(folder).expanduser().is_dir():
                raise Refusal(f"{flag} names '{folder}', which is not a folder.")

    def primary(self) -> Path | None:
        """With `config_path` alone it is that folder's config.yaml, if there is one."""
        if not (self.config_name or self.config_path):
            return None
        name = str(Path(self.config_name or "config").expanduser())
        folders = self._named_folders() or [Path.cwd()]
        found = next(filter(None, (yaml_file(folder / name) for folder in folders)), None)
        if found or not self.config_name:
            return found
        known = [file.stem for folder in folders for file in folder.iterdir() if is_yaml(file)]
        is_shipped = name in self.options("experiment")
        hint = f"For that experiment, write +experiment={name}." if is_shipped else suggest(name, known)
        raise Refusal(f"--config-name names '{name}', which is not a YAML file in '{folders[0]}'. {hint}")

    def folders(self) -> list[Path]:
        """Where the user's groups are. A primary file that is named alone has them beside it."""
        primary = None if self._named_folders() else self.primary()
        return [primary.parent] if primary else self._named_folders()

    def options(self, group: str) -> list[str]:
        folders = [root / group for root in (*([CONF_DIR] if group in GROUPS else []), *self.folders())]
        files = [file.relative_to(one) for one in folders for file in one.rglob("*") if is_yaml(file)]
        return sorted({str(file.with_suffix("")) for file in files})

    def group_of(self, override: Override) -> str | None:
        """The group whose file it chooses, if it is no setting."""
        found = GROUP_KEY.fullmatch(override.key)
        if not found or isinstance(override.value, dict):
            return None
        return found["group"] if override.key in GROUPS or self.options(found["group"]) else None

    def _named_folders(self) -> list[Path]:
        return [Path(folder).expanduser().resolve() for folder in (self.config_path, self.config_dir) if folder]


class ShippedFiles(FileConfigSource):
    """Only the groups and the base, so that a user's `config.yaml`, `model/` or `data/` is not hidden by Rota's."""

    @staticmethod
    def scheme() -> str:
        return "rota-shipped"

    def is_group(self, config_path: str) -> bool:
        return config_path in ("", *GROUPS)

    def is_config(self, config_path: str) -> bool:
        return config_path == BASE or (config_path.split("/")[0] in GROUPS and super().is_config(config_path))

    def load_config(self, config_path: str) -> ConfigResult:
        result = super().load_config("config" if config_path == BASE else config_path)
        return replace(result, config=marked(result.config)) if config_path.startswith("experiment/") else result


SourcesRegistry.instance().register(ShippedFiles)


def compose(choices: list[Override], sources: Sources, workflow: str | None) -> tuple[dict[Any, Any], dict[str, Any]]:
    """Return the settings that the files give, which `remove_marks` must follow, and what they say under `hydra`."""
    primary = sources.primary()
    defaults = [BASE, {"workflow": workflow or DEFAULT_WORKFLOW}, *([PRIMARY] if primary else []), "_self_"]
    ConfigStore.instance().store(ENTRY, {"defaults": defaults})
    with _as_hydra_1_3():
        tree = _load(ConfigLoaderImpl(_search_path(sources)), choices)
    hydra = tree.pop("hydra")
    chosen = hydra["runtime"]["choices"]
    if "experiment" in tree:
        raise Refusal(f"The experiment '{chosen['experiment']}' must start with the line `# @package _global_`.")
    if chosen["workflow"]:  # an experiment may hold its own
        tree.setdefault("workflow", {})["name"] = chosen["workflow"]
    if name := chosen.get("experiment") or (primary and primary.stem != "config" and primary.stem):
        tree["runtime"].setdefault("exp_name", name)
    return with_links(tree) if tree.get("workflow", {}).get("links") else tree, hydra


def run_directory(hydra: dict[str, Any], sweeping: bool) -> str:
    """Hydra's directories and `sweeper.params` are the only settings of its own that mean something here."""
    idle = {f"job.{key}": hydra["job"][key] for key in ("chdir", "env_set", "env_copy")}
    idle["callbacks"] = hydra["callbacks"]
    if name := next((name for name, value in idle.items() if value), None):
        raise Refusal(f"hydra.{name} would do nothing: Hydra composes the settings, and runs no job. Remove it.")
    if not sweeping and (hydra["sweeper"].get("params") or hydra["mode"] == RunMode.MULTIRUN):
        raise Refusal("hydra.sweeper.params would do nothing in a single run. Add --multirun, or remove the sweep.")
    return with_time((sweeping and hydra["sweep"]["dir"]) or hydra["run"]["dir"])


def with_time(folder: str) -> str:
    """The time is read once, so that every use of the setting names the same folder."""
    return re.sub(r"\$\{now:([^}]*)\}", lambda match: time.strftime(match[1]), str(folder))


def _search_path(sources: Sources) -> ConfigSearchPathImpl:
    """As in Hydra, the first place that has a file wins: `--config-path`, then Rota's own, then `--config-dir`."""
    path, folders = ConfigSearchPathImpl(), sources.folders()
    first = 1 if sources.config_path or not sources.config_dir else 0
    path.append("hydra", "pkg://hydra.conf")
    if primary := sources.primary():
        path.append("primary", f"{PrimaryFile.scheme()}://{primary}")
    places = [f"{UserFiles.scheme()}://{folder}" for folder in folders]
    places.insert(first, f"{ShippedFiles.scheme()}://{CONF_DIR}")
    for place in places:
        path.append("files", place)
    path.append("schema", "structured://")
    return path


def _load(loader: ConfigLoaderImpl, choices: list[Override]) -> dict[Any, Any]:
    """Hydra wants a `+` just where no defaults list has the group yet. Rota takes a choice with or without it."""
    added: set[str] = set()
    while True:
        overrides = [_as_text(choice, choice.key in added) for choice in choices]
        try:
            tree: Any = OmegaConf.to_container(loader.load_configuration(ENTRY, overrides, RunMode.RUN))
        except ConfigCompositionException as error:
            absent = {one.key for one in choices if f"Could not override '{one.key}'" in str(error)}
            if absent <= added:
                raise
            added |= absent
        else:
            return dict(tree)


def _as_text(choice: Override, adds: bool) -> str:
    if choice.removes:
        return f"~{choice.key}"
    if isinstance(choice.value, list):
        return f"{'+' * adds}{choice.key}=[{','.join(quoted(str(name)) for name in choice.value)}]"
    return f"{'+' * adds}{choice.key}={quoted(str(choice.value))}"


@contextmanager
def _as_hydra_1_3() -> Iterator[None]:
    Plugins.instance()  # it registers Hydra's own sources and defaults
    setup_globals()
    base = version.VersionBase.instance()
    before = base.version_base
    version.setbase("1.3")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        base.version_base = before
