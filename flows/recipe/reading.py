"""This module reads a recipe's file and its overrides, and puts the steps in an order in which they can run."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from conf.catalog import CONF_DIR
from conf.errors import Refusal, suggest
from conf.keys import flattened, kind_of, leaves
from conf.load import load_config
from conf.loading.compose import GROUPS, UserFiles, is_yaml, with_time, yaml_file
from conf.loading.overrides import explained, parse_override, quoted
from conf.redaction import map_texts
from conf.schema import Config
from conf.schema.setting import members
from conf.secrets import escaped

SHIPPED = CONF_DIR / "recipe"
KEYS = ("steps", "settings", "config_dir")
FOLDER = "runtime.output_dir"
STEP_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]{0,39}")  # it becomes a part of a folder's name and of artifacts' keys
REFERENCE = re.compile(r"(?<!\\)\$\{\s*(?P<first>[\w-]+)\.(?P<rest>[^${}]*?)\s*\}")
EXAMPLE = "steps:\n  sft: {experiment: sft}\n  dpo: {experiment: dpo, models.policy.path: '${steps.sft.export}'}"
Layer = dict[str, Any]  # settings by their dotted keys


@dataclass(frozen=True)
class Step:
    name: str
    layers: tuple[Layer, ...]  # a later one wins
    needs: tuple[str, ...]  # the steps whose exports it names
    config_dir: str | None

    def config(self, exports: Mapping[str, Path], folder: Path) -> Config:
        """Return the step's settings, with `exports` for those of the steps that it needs, to run in `folder`."""

        def export(found: re.Match[str]) -> str:
            return escaped(str(exports[found["rest"].partition(".")[0]])) if found["first"] == "steps" else found[0]

        layers = map_texts(lambda text: REFERENCE.sub(export, text), list(self.layers))
        return load_config([*layers, {FOLDER: escaped(str(folder))}], self.config_dir)


@dataclass(frozen=True)
class Recipe:
    name: str
    steps: dict[str, Step]  # each after those that it needs
    folder: Path | None  # as `runtime.output_dir` names it


def shipped_recipes() -> list[str]:
    return sorted(file.stem for file in SHIPPED.glob("*.yaml"))


def reference_to(step: str) -> str:
    return f"${{steps.{step}.export}}"


def read_recipe(given: str, overrides: Sequence[str] = (), anchor: Callable[[str], str] = str) -> Recipe:
    """Read a file, or a shipped recipe by its name. `anchor` may rewrite an override, less the name of its step."""
    file = _find(given)
    with explained(str(file)):
        # With a folder in its name, the file is not taken for a primary one, which has Hydra's `defaults`.
        loaded = UserFiles("recipe", f"{UserFiles.scheme()}://{file.parent}").load_config(f"./{file.name}")
        tree: Any = OmegaConf.to_container(loaded.config)
    for key in (key for key in tree if key not in KEYS):
        is_a_setting = key in GROUPS or kind_of(str(key).partition(".")[0])
        hint = "A setting for all steps goes under `settings`." if is_a_setting else suggest(str(key), KEYS)
        raise Refusal(f"{file} has the key '{key}', which a recipe does not take. {hint}")
    own = _steps_in(tree.get("steps"), file)
    shared, typed = _layer(tree.get("settings"), f"{file}: `settings`"), _typed(overrides, list(own), anchor)

    folders = [layer.pop(FOLDER) for layer in (shared, *(one for step, one in typed if not step)) if FOLDER in layer]
    config_dir = _config_dir(tree.get("config_dir"), file)
    steps = {}
    for name, layer in own.items():
        layers = (shared, layer, *(one for step, one in typed if step in ("", name)))
        _check_keys(name, layers)
        steps[name] = Step(name, layers, _needs(name, layers, list(own)), config_dir)
    return Recipe(file.stem, _in_order(steps), _folder(folders[-1]) if folders and folders[-1] else None)


def _find(given: str) -> Path:
    path, shipped = Path(given).expanduser().absolute(), shipped_recipes()
    if file := yaml_file(path):
        return file
    if given in shipped:
        return SHIPPED / f"{given}.yaml"
    if os.path.isfile(path):
        raise Refusal(f"'{given}' is no recipe: the name of one ends in .yaml or .yml.")
    beside = [str(Path(given).parent / file.name) for file in path.parent.glob("*") if is_yaml(file)]
    raise Refusal(f"There is no recipe '{given}', as a file or a shipped one. {suggest(given, [*shipped, *beside])}")


def _steps_in(steps: Any, file: Path) -> dict[str, Layer]:
    if not (steps and isinstance(steps, dict)):
        raise Refusal(f"{file} needs `steps`, with the settings of each step under its name:\n{EXAMPLE}")
    alike: dict[str, str] = {}
    for name in steps:
        if not (isinstance(name, str) and STEP_NAME.fullmatch(name)):
            raise Refusal(f"{file} names a step '{name}'. Use up to 40 letters, digits, - and _, with a letter first.")
        if name in GROUPS or kind_of(name):
            raise Refusal(
                f"{file} names a step '{name}', so `{name}.KEY=VALUE` could mean the step or the settings of that "
                "name. Give the step another name."
            )
        if (other := alike.setdefault(name.lower().replace("_", "-"), name)) != name:
            raise Refusal(f"{file} has the steps '{other}' and '{name}', which the UI cannot tell apart. Rename one.")
    return {name: _layer(settings, f"{file}: the step '{name}'") for name, settings in steps.items()}


def _layer(settings: Any, place: str) -> Layer:
    if not isinstance(settings, dict | None):
        raise Refusal(f"{place} must hold `key: value` lines, such as `runtime.seed: 1`.")
    layer: Layer = {}
    for key, value in flattened(settings or {}):
        if key in layer:
            raise Refusal(f"{place} sets {key} twice. Give it once.")
        layer[key] = value
    return layer


def _typed(overrides: Sequence[str], steps: list[str], anchor: Callable[[str], str]) -> list[tuple[str, Layer]]:
    """Return each override as a layer, with the step that it is for. That is empty if it is for all steps."""
    typed, sections = [], [item.name for item in members(Config)]
    for text in overrides:
        key = parse_override(text).key
        first, dot, _ = key.partition(".")
        step = first if dot and first in steps else ""
        if dot and not step and first not in sections and suggest(first, steps).startswith("Did"):
            raise Refusal(f"'{key}' is for the step '{first}', which the recipe lacks. {suggest(first, steps)}")
        override = parse_override(anchor(text.replace(f"{step}.", "", 1) if step else text))
        sign = "~" if override.removes else "+" * (override.adds and override.key != FOLDER)
        typed.append((step, {sign + override.key: override.value}))
    return typed


def _check_keys(step: str, layers: Sequence[Layer]) -> None:
    keys = {key.lstrip("+") for layer in layers for key in layer}
    if folder := next((key for key in (FOLDER, "hydra.run.dir") if key in keys), None):
        raise Refusal(
            f"The step '{step}' sets {folder}, but the recipe names its steps' run directories. "
            f"For the folder that holds them, give {FOLDER} for all steps."
        )
    if nested := next((key for key in sorted(keys) if key.split(".")[0] in KEYS), None):
        raise Refusal(f"The step '{step}' has the key '{nested}'. A step holds its settings directly:\n{EXAMPLE}")
    if not keys & {"workflow", "experiment"}:
        misspelt = [key for key in sorted(keys) if "." not in key and key not in GROUPS and not kind_of(key)]
        hint = f" It has the unknown key '{misspelt[0]}'." if misspelt else ""
        raise Refusal(f"The step '{step}' names no `workflow` and no `experiment`.{hint}")


def _needs(step: str, layers: Sequence[Layer], steps: list[str]) -> tuple[str, ...]:
    needs = []
    for found in (found for _, value in leaves(layers) for found in REFERENCE.finditer(str(value))):
        other, _, what = found["rest"].partition(".")
        if found["first"] in steps and found["rest"] == "export":
            raise Refusal(f"The step '{step}' has {found[0]}. Write {reference_to(found['first'])}.")
        if found["first"] != "steps":
            continue
        if other not in steps:
            raise Refusal(f"The step '{step}' has {found[0]}, but there is no step '{other}'. {suggest(other, steps)}")
        if what != "export":
            raise Refusal(f"The step '{step}' has {found[0]}, but a step offers only {reference_to(other)}.")
        needs.append(other)
    return tuple(dict.fromkeys(needs))


def _in_order(steps: dict[str, Step]) -> dict[str, Step]:
    """Keep the order of the file, but for a step that is needed before its place."""
    try:
        TopologicalSorter({name: step.needs for name, step in steps.items()}).prepare()
    except CycleError as error:
        cycle = " needs the export of ".join(f"'{name}'" for name in reversed(error.args[1]))
        raise Refusal(f"The recipe has a cycle, so no step of it can start: {cycle}.") from None
    ordered: dict[str, Step] = {}
    while len(ordered) < len(steps):
        step = next(one for one in steps.values() if one.name not in ordered and ordered.keys() >= set(one.needs))
        ordered[step.name] = step
    return ordered


def _config_dir(given: Any, file: Path) -> str | None:
    if given is not None and not os.path.isdir(os.path.expanduser(str(given))):
        raise Refusal(f"{file}: `config_dir` is '{given}', which is not a folder.")
    return None if given is None else str(given)


def _folder(given: Any) -> Path:
    """Return the recipe's folder. It may come from a variable, as a run's may."""
    return Path(str(load_config([f"{FOLDER}={quoted(with_time(given))}"]).runtime.output_dir))
