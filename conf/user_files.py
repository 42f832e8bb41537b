"""Hands Hydra the user's own files of settings, as people save them, and within limits."""

import re
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any, get_args, get_origin

import yaml
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.sources_registry import SourcesRegistry
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf

from conf.errors import Refusal
from conf.schema import Config
from conf.text_files import MAX_YAML_NESTING, read_yaml_text, refusing_bad_yaml

SCHEME, SUFFIXES = "rota", (".yaml", ".yml")
GROUPS = ("workflow", "experiment", "cluster", "network")
PRIMARY = "rota_primary"  # the name by which Hydra asks for the file of `--config-name`
MAX_VALUES = 10_000
PACKAGE = re.compile(r"^\s*#\s*@package\s+(\S+)", re.MULTILINE)
PASTED_SPACES = re.compile(r"^[ \xa0-]*([\w./ ]+:\xa0+)?", re.MULTILINE)  # a web page indents with no-break spaces
EMPTY_LAST_DOCUMENT = re.compile(r"^---[ \t]*(\n[ \t]*(#.*)?)*\Z", re.MULTILINE)


def is_yaml(file: Path) -> bool:
    return file.suffix.lower() in SUFFIXES


def yaml_file(name: Path) -> Path | None:
    """Return the YAML file of this name, which may be given without its suffix."""
    files = (Path(f"{name}{suffix}") for suffix in ("", *SUFFIXES, *map(str.upper, SUFFIXES)))
    return next((file for file in files if is_yaml(file) and file.is_file()), None)


class UserFiles(FileConfigSource):
    """Hydra's own source misses `# @package` below a comment or `---`, and expands aliases without bound."""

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
    """The one file that its path names."""

    @staticmethod
    def scheme() -> str:
        return f"{SCHEME}-primary"

    def available(self) -> bool:
        return True

    def _file(self, config_path: str) -> Path | None:
        return Path(self.path) if config_path == PRIMARY else None


SourcesRegistry.instance().register(UserFiles)
SourcesRegistry.instance().register(PrimaryFile)


def _as_a_primary(tree: dict[Any, Any], file: Path) -> dict[Any, Any]:
    """Rota's own defaults always lie below it. So it need not name them, and its choice in their groups overrides."""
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
    """Aliases are followed, so that a few lines cannot stand for billions of values, or hold themselves."""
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
    """A section whose lines are all commented out reads as null, and means that nothing is set in it."""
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
