"""This module has Hydra compose Rota's files with the user's. A Hydra program's own state is left alone."""

import re
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, get_args, get_origin

import yaml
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
from conf.loading.completion import marked
from conf.loading.interpolations import with_links
from conf.loading.overrides import Override, quoted
from conf.schema import Config
from conf.text_files import MAX_YAML_NESTING, read_yaml_text, refusing_bad_yaml

DEFAULT_WORKFLOW = "ppo"
ENTRY, BASE = "rota_entry", "rota_base"  # names that neither a user's file nor a host program's schema has
GROUP_KEY = re.compile(r"(?P<group>[\w-]+(/[\w-]+)*)(@[\w.]+)?")
SCHEME, SUFFIXES = "rota", (".yaml", ".yml")
GROUPS = ("workflow", "experiment", "cluster", "network")
PRIMARY = "rota_primary"  # the name by which Hydra asks for the file of `--config-name`
MAX_VALUES = 10_000
PACKAGE = re.compile(r"^\s*#\s*@package\s+(\S+)", re.MULTILINE)
PASTED_SPACES = re.compile(r"^[ \xa0-]*([\w./ ]+:\xa0+)?", re.MULTILINE)  # a web page indents with no-break spaces
EMPTY_LAST_DOCUMENT = re.compile(r"^---[ \t]*(\n[ \t]*(#.*)?)*\Z", re.MULTILINE)


@dataclass(frozen=True)
class Sources:
    """`Sources` name the user's own files, as Hydra's flags of these names do."""

    config_dir: str | None = None
    config_path: str | None = None
    config_name: str | None = None

    def check(self) -> None:
        for flag, folder in (("--config-dir", self.config_dir), ("--config-path", self.config_path)):
            if folder and not Path(folder).expanduser().is_dir():
                raise Refusal(f"{flag} names '{folder}', which is not a folder.")

    def primary(self) -> Path | None:
        """Return the primary file. With `config_path` alone that is the folder's config.yaml, if there is one."""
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
        """Return the folders of the user's groups. A primary file that is named alone has them beside it."""
        primary = None if self._named_folders() else self.primary()
        return [primary.parent] if primary else self._named_folders()

    def options(self, group: str) -> list[str]:
        folders = [root / group for root in (*([CONF_DIR] if group in GROUPS else []), *self.folders())]
        files = [file.relative_to(one) for one in folders for file in one.rglob("*") if is_yaml(file)]
        return sorted({str(file.with_suffix("")) for file in files})

    def group_of(self, override: Override) -> str | None:
        """Return the group whose file `override` chooses, or None if it is a setting."""
        found = GROUP_KEY.fullmatch(override.key)
        if not found or isinstance(override.value, dict):
            return None
        return found["group"] if override.key in GROUPS or self.options(found["group"]) else None

    def _named_folders(self) -> list[Path]:
        return [Path(folder).expanduser().resolve() for folder in (self.config_path, self.config_dir) if folder]


class ShippedFiles(FileConfigSource):
    """`ShippedFiles` offers only the groups and the base, so as not to hide a user's `config.yaml` or `model/`."""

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


class UserFiles(FileConfigSource):
    """`UserFiles` replaces Hydra's source, which misses `# @package` below a comment and has no bound on aliases."""

    @staticmethod
    def scheme() -> str:
        return SCHEME

    def is_config(self, config_path: str) -> bool:
        return self._file(config_path) is not None

    def load_config(self, config_path: str) -> ConfigResult:
        file = self._file(config_path)
        assert file, "Hydra asks only for what is there"
        text = re.sub(r"\r\n?", "\n", read_yaml_text(file))
        text = PASTED_SPACES.sub(lambda found: found[0].replace("\xa0", " "), text)
        package = PACKAGE.search(text)
        tree = _parse(text, file)
        if "/" not in config_path:
            tree = _as_a_primary(tree, file)
        if "/" not in config_path or (package and package[1] == "_global_"):
            tree = _without_empty_sections(tree, Config)
        header = {"package": package[1] if package else None}
        return ConfigResult(self.provider, f"{SCHEME}://{self.path}", OmegaConf.create(tree), header)

    def _file(self, config_path: str) -> Path | None:
        return yaml_file(Path(self.path, config_path))


class PrimaryFile(UserFiles):
    @staticmethod
    def scheme() -> str:
        return f"{SCHEME}-primary"

    def available(self) -> bool:
        return True

    def _file(self, config_path: str) -> Path | None:
        return Path(self.path) if config_path == PRIMARY else None


for source in (ShippedFiles, UserFiles, PrimaryFile):
    SourcesRegistry.instance().register(source)


def compose(choices: list[Override], sources: Sources, workflow: str | None) -> tuple[dict[Any, Any], dict[str, Any]]:
    """Return the settings that the files give, which `remove_marks` must follow, and what they say under `hydra`."""
    if sources == Sources():
        return deepcopy(_compose_shipped(tuple(choices), workflow))
    return _compose(choices, sources, workflow)


@lru_cache
def _compose_shipped(choices: tuple[Override, ...], workflow: str | None) -> tuple[dict[Any, Any], dict[str, Any]]:
    """Compose Rota's own files once for a sweep or a server. Unlike the user's, they do not change meanwhile."""
    return _compose(list(choices), Sources(), workflow)


def _compose(choices: list[Override], sources: Sources, workflow: str | None) -> tuple[dict[Any, Any], dict[str, Any]]:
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
    if chosen.get("experiment"):
        tree["runtime"].setdefault("exp_name", chosen["experiment"])
    if primary and primary.stem != "config":
        tree["runtime"].setdefault("exp_name", primary.stem)
    has_links = tree.get("workflow", {}).get("links")
    return (with_links(tree) if has_links else tree), hydra


def run_directory(hydra: dict[str, Any], sweeping: bool) -> str:
    """Return Hydra's output directory, and refuse those of its settings that would do nothing here."""
    idle = {f"job.{key}": hydra["job"][key] for key in ("chdir", "env_set", "env_copy")}
    idle["callbacks"] = hydra["callbacks"]
    if name := next((name for name, value in idle.items() if value), None):
        raise Refusal(f"hydra.{name} would do nothing: Hydra composes the settings, and runs no job. Remove it.")
    if not sweeping and (hydra["sweeper"].get("params") or hydra["mode"] == RunMode.MULTIRUN):
        raise Refusal("hydra.sweeper.params would do nothing in a single run. Add --multirun, or remove the sweep.")
    return with_time((sweeping and hydra["sweep"]["dir"]) or hydra["run"]["dir"])


def with_time(folder: str) -> str:
    """Fill in `${now:...}` once, so that every use of the setting names the same folder."""
    return re.sub(r"\$\{now:([^}]*)\}", lambda match: time.strftime(match[1]), str(folder))


def _search_path(sources: Sources) -> ConfigSearchPathImpl:
    """Order the folders as Hydra does: `--config-path`, then Rota's own, then `--config-dir`. The first wins."""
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
    """Take a choice with or without `+`, which Hydra wants just where no defaults list has the group yet."""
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


def is_yaml(file: Path) -> bool:
    return file.suffix.lower() in SUFFIXES


def yaml_file(name: Path) -> Path | None:
    """Return the YAML file of this name, which may be given without its suffix."""
    files = (Path(f"{name}{suffix}") for suffix in ("", *SUFFIXES, *map(str.upper, SUFFIXES)))
    return next((file for file in files if is_yaml(file) and file.is_file()), None)


def _as_a_primary(tree: dict[Any, Any], file: Path) -> dict[Any, Any]:
    """Rewrite a primary file's defaults. Rota's own always lie below it, so a choice in their groups overrides."""
    defaults, workflow = tree.get("defaults", []), tree.get("workflow")
    if not isinstance(defaults, list):
        raise Refusal(f"{file}: `defaults` must be a list.")
    if isinstance(workflow, str):
        raise Refusal(f"{file}: a workflow is chosen in the defaults list. Write `defaults: [workflow: {workflow}]`.")
    is_whole = isinstance(workflow, dict) and workflow.get("name") and {"stages", "eval"} & set(workflow)
    kept, overriding = [], [{"override workflow": None}] if is_whole else []  # as `--cfg job` prints it
    for entry in defaults:
        group = str(next(iter(entry), "")) if isinstance(entry, dict) else ""
        if group.lstrip("/") in set(GROUPS) - {"experiment"}:
            overriding.append({f"override {group}": entry[group]})
        elif group.startswith("override "):
            overriding.append(entry)
        elif entry not in ("config", "/config") or any(file.parent.glob("config.y*ml")):
            kept.append(entry)
    return tree | {"defaults": kept + overriding}


def _parse(text: str, file: Path) -> dict[Any, Any]:
    text = EMPTY_LAST_DOCUMENT.sub("", text)
    with refusing_bad_yaml(file):
        node = yaml.compose(text, yaml.SafeLoader)
        if node is None:
            return {}
        if not isinstance(node, yaml.MappingNode):
            raise Refusal(f"{file} does not hold `key: value` lines.")
        _check_expansion(node, file)
        tree: Any = OmegaConf.to_container(OmegaConf.create(text))
    return {key: value for key, value in tree.items() if not (key == "defaults" and value is None)}


def _check_expansion(root: yaml.Node, file: Path) -> None:
    """Follow the YAML aliases, so that a few lines cannot stand for billions of values, or hold themselves."""
    waiting, count = [(root, 0)], 0
    while waiting:
        node, depth = waiting.pop()
        place, is_scalar = f"{file}, line {node.start_mark.line + 1}", isinstance(node, yaml.ScalarNode)
        count += 1 + (len(node.value) // 1000 if is_scalar else 0)
        if count > MAX_VALUES or depth > MAX_YAML_NESTING:
            limit = f"{MAX_YAML_NESTING} levels" if depth > MAX_YAML_NESTING else f"{MAX_VALUES:,} values"
            raise Refusal(f"{place}: with its YAML aliases, the file expands beyond the limit of {limit}.")
        if isinstance(node, yaml.MappingNode):
            waiting += [(child, depth + 1) for pair in node.value for child in pair]
        elif not is_scalar:
            waiting += [(child, depth + 1) for child in node.value]


def _without_empty_sections(tree: Any, kind: Any) -> Any:
    """Drop the sections that read as null because all their lines are commented out."""
    if not isinstance(tree, dict):
        return tree
    if is_dataclass(kind):
        kinds = {item.name: item.type for item in fields(kind)}
        sections = {name for name, one in kinds.items() if is_dataclass(one) or get_origin(one) in (dict, list)}
        kept = {name: value for name, value in tree.items() if value is not None or name not in sections}
        return {name: _without_empty_sections(value, kinds.get(name)) for name, value in kept.items()}
    if get_origin(kind) is dict and is_dataclass(member := get_args(kind)[1]):
        return {name: _without_empty_sections({} if value is None else value, member) for name, value in tree.items()}
    return tree
