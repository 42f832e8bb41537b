"""This module reads ChatLearn's YAML, with its variables and includes. Nothing in them is evaluated."""

import math
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from conf.errors import Refusal
from conf.keys import leaves
from conf.text_files import MAX_YAML_NESTING, read_yaml_text, refusing_bad_yaml

MAX_VALUES = 50_000
VARIABLE = re.compile(r"\$\{\s*([\w.-]+)\s*(?::((?:[^{}]|\{[^{}]*\})*))?\}")
WORDS = {"true": True, "false": False, "none": None, "null": None, "~": None, "": None}
PLAIN_TAGS = {f"tag:yaml.org,2002:{name}" for name in "map seq str int float bool null merge timestamp value".split()}  # noqa: SIM905
SWITCHES = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
KINDS = {int: "a whole number", float: "a number", bool: "True or False", str: "a text"}


@dataclass(frozen=True)
class Leaf:
    value: Any
    text: str  # as it was written, for a name such as `007`
    place: str  # its file and line
    unset: str | None = None  # the variable that it lacks


Tree = dict[str, Any]  # of leaves and trees


def typed(text: str) -> Any:
    bare = text.strip()
    if bare.lower() in WORDS:
        return WORDS[bare.lower()]
    if re.fullmatch(r"[-+]?[0-9][0-9_]{0,30}", bare):
        return int(bare.replace("_", ""))
    if re.fullmatch(r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?", bare):
        return float(bare)
    if re.fullmatch(r"\[[^\[\]]*\]", bare):
        items = re.findall(r"""\s*("[^"]*"|'[^']*'|[^,]+)""", bare[1:-1].strip())
        return [item[1:-1] if item[0] in "\"'" else typed(item.strip()) for item in items]
    return text


def merged(base: Tree, over: Tree) -> Tree:
    both = [key for key in over if isinstance(base.get(key), dict) and isinstance(over[key], dict)]
    return base | over | {key: merged(base[key], over[key]) for key in both}


class ChatLearnFiles:
    """`ChatLearnFiles` reads the files of one configuration, whose paths are relative to the entry file's folder."""

    def __init__(self, entry: str) -> None:
        self.entry = Path(entry).expanduser()
        self._read: dict[str, Tree] = {}
        self._values = 0

    def entry_file(self) -> Tree:
        return self._file(self.entry, "chatlearn", ())

    def named_file(self, name: Leaf) -> Tree:
        return self._file(self._locate(name.text, name, self.entry), name.place, ())

    def _locate(self, name: str, leaf: Leaf, beside: Path) -> Path:
        if leaf.unset:
            raise Refusal(f"{leaf.place} names a file by the variable '{leaf.unset}', which is not set. Export it.")
        paths = [folder / os.path.expanduser(name) for folder in (self.entry.parent, beside.parent)]
        return next(filter(os.path.isfile, paths), paths[0])

    def _file(self, file: Path, named_at: str, including: tuple[str, ...]) -> Tree:
        if not os.path.isfile(file):
            raise Refusal(f"{named_at} names {str(file)!r}, and there is no such file.")
        real = os.path.realpath(file)
        if real in including:
            chain = " -> ".join(os.path.basename(one) for one in (*including[including.index(real) :], real))
            raise Refusal(f"{named_at}: the includes form a cycle: {chain}. Remove one of them.")
        if len(including) > MAX_YAML_NESTING:
            raise Refusal(f"{named_at}: the includes nest more than {MAX_YAML_NESTING} deep, which is the limit.")
        if real not in self._read:
            own = self._parse(file)
            inherited: Tree = {}
            for leaf in filter(None, (own.pop("include", None), own.pop("includes", None))):
                if isinstance(leaf, dict):
                    raise Refusal(f"{file}: `includes` takes a file's name, or a list of names.")
                one_name = [leaf.text] if leaf.value or leaf.unset else []
                for name in leaf.value if isinstance(leaf.value, list) else one_name:
                    included = self._file(self._locate(str(name), leaf, file), leaf.place, (*including, real))
                    inherited = merged(inherited, included)
            self._read[real] = merged(inherited, own)
        return self._read[real]

    def _parse(self, file: Path) -> Tree:
        with refusing_bad_yaml(file):
            node = yaml.compose(read_yaml_text(file).replace("\xa0", " "), yaml.SafeLoader)
        tree = self._convert(node, file, 0) if node else {}
        if isinstance(tree, Leaf) and tree.value is not None:
            raise Refusal(f"{file} does not hold `key: value` lines, so it is not a ChatLearn configuration.")
        return tree if isinstance(tree, dict) else {}

    def _convert(self, node: yaml.Node, file: Path, depth: int) -> Any:
        """Convert a node, and count its aliases as they expand, so that a few lines cannot stand for billions."""
        place = f"{file}, line {node.start_mark.line + 1}"
        self._values += 1 + (len(node.value) // 100 if isinstance(node, yaml.ScalarNode) else 0)
        if self._values > MAX_VALUES or depth > MAX_YAML_NESTING:
            limit = f"{MAX_YAML_NESTING} levels" if depth > MAX_YAML_NESTING else f"{MAX_VALUES:,} values"
            raise Refusal(f"{place}: with its YAML aliases, the configuration expands beyond the limit of {limit}.")
        if node.tag not in PLAIN_TAGS:
            raise Refusal(f"{place} has the tag {node.tag!r}. Only plain values are read; remove it.")
        if isinstance(node, yaml.ScalarNode):
            return _scalar(node, place)
        if isinstance(node, yaml.SequenceNode):
            items = [self._convert(item, file, depth + 1) for item in node.value]
            unset = next((item.unset for item in items if isinstance(item, Leaf) and item.unset), None)
            values = [item.value if isinstance(item, Leaf) else item for item in items]
            return Leaf(None if unset else values, "[...]", place, unset)
        own: Tree = {}
        inherited: Tree = {}
        for key, item in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise Refusal(f"{place} has a list or a mapping as a key. Put quotes around a value with braces.")
            if key.value != "<<":
                own[key.value.strip()] = self._convert(item, file, depth + 1)
                continue
            for source in item.value if isinstance(item, yaml.SequenceNode) else [item]:
                if not isinstance(tree := self._convert(source, file, depth + 1), dict):
                    raise Refusal(f"{place}: `<<` takes a mapping, or a list of them.")
                inherited = {**tree, **inherited}
        return {**inherited, **own}


def _scalar(node: yaml.ScalarNode, place: str) -> Leaf:
    unset: list[str] = []

    def value_of(match: re.Match[str]) -> str:
        if value := os.environ.get(match[1]):
            return value  # as it is: a variable that it names is not looked up
        if match[2] is None:
            unset.append(match[1])
        return VARIABLE.sub(value_of, match[2] or "")

    text, whole = VARIABLE.sub(value_of, node.value), VARIABLE.fullmatch(node.value.strip())
    if unset:
        return Leaf(None, "", place, unset[0])
    leaf = Leaf(text if node.style and not whole else typed(text), text, place)
    return replace(leaf, place=f"{place} (variable '{whole[1]}')") if whole and os.environ.get(whole[1]) else leaf


class Section:
    """A `Section` ticks off its keys as they are taken. A later tree wins, except where its value is null."""

    def __init__(self, name: str, *trees: Tree) -> None:
        self.name = name
        self.leaves: dict[str, Leaf] = {}
        for path, leaf in leaves(trees):
            key = ".".join(map(str, path[1:]))
            if leaf.value is not None or key not in self.leaves:
                self.leaves[key] = leaf
        self._taken: set[str] = set()

    def take(self, kind: type, *keys: str) -> Any:
        """Return the value of the first of these spellings that has one, or None."""
        self._taken.update(keys)
        found = [self._converted(key, kind) for key in keys if key in self.leaves]
        return next((value for value in found if value is not None), None)

    def unset(self, *keys: str) -> str | None:
        return next((leaf.unset for key in keys if (leaf := self.leaves.get(key)) and leaf.unset), None)

    def rest(self) -> dict[str, Leaf]:
        return {key: leaf for key, leaf in self.leaves.items() if key not in self._taken}

    def _converted(self, key: str, kind: type) -> Any:
        leaf = self.leaves[key]
        value = typed(leaf.value) if isinstance(leaf.value, str) and kind is not list else leaf.value
        if value is None:
            return None
        if kind is list:
            items = value if isinstance(value, list) else [leaf.text]
            if all(isinstance(item, str | int | float) or _are_names(item) for item in items):
                return items
        elif kind is str and not isinstance(leaf.value, list):
            return leaf.text
        elif kind is bool and str(value).lower() in SWITCHES:
            return SWITCHES[str(value).lower()]
        elif kind in (int, float) and type(value) in (int, float) and math.isfinite(value) and kind(value) == value:
            return kind(value)
        wanted = KINDS.get(kind, "a name or a list of names")
        raise Refusal(f"{leaf.place}: {self.name}.{key} is {leaf.text[:60]!r}; it must be {wanted}.")


def _are_names(item: Any) -> bool:
    return isinstance(item, list) and all(isinstance(name, str) for name in item)
