"""This module makes `chatlearn=FILE` the layer of settings between the experiment and the command line."""

import glob
import os
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml

from conf.chatlearn import models
from conf.chatlearn.dialect import ChatLearnFiles, Section, merged
from conf.chatlearn.run import RunTranslator
from conf.chatlearn.translation import Translation, literal
from conf.errors import Refusal, suggest
from conf.keys import look_up
from conf.loading.overrides import Override
from conf.schema import Config, ModelConfig
from conf.schema.workflow import StageConfig
from conf.secrets import scrub

SECTIONS = ("models", "runtime", "rlhf", "runtime_env")
MEGATRON_FILES = ("latest_checkpointed_iteration.txt", "iter_[0-9]*", "mp_rank_[0-9]*")
HEADER = "# @package _global_\n# Imported from ChatLearn. It holds its own workflow.\n"


def is_option(override: Override) -> bool:
    return override.key.partition(".")[0] == "chatlearn"


class Importer:
    def __init__(self, overrides: Sequence[Override], named: str | None) -> None:
        """Read the entry file. `named` is the workflow that the command line or the command asks for."""
        file, self.save_as, named_roles = _options([override for override in overrides if is_option(override)])
        self.reader, self.layer = ChatLearnFiles(file), Translation()
        entry = self.reader.entry_file()
        self._others = Section("", {key: item for key, item in entry.items() if key not in SECTIONS})
        sections: dict[str, Any] = {name: entry[name] if isinstance(entry.get(name), dict) else {} for name in SECTIONS}
        if not sections["models"]:
            raise Refusal(f"{file} has no `models`, so it is not a ChatLearn entry file. Name the file that has them.")
        typed = {override.key for override in overrides}
        self.models = [models.read_model(name, keys, self.reader, typed) for name, keys in sections["models"].items()]
        self._environment = Section("runtime_env", sections["runtime_env"])
        runtime = Section("runtime", merged(sections["rlhf"], sections["runtime"]))
        self._run = RunTranslator(self.models, runtime, self.layer)
        models.assign_roles(self.models, named_roles)
        self._named = named
        self.workflow = self._choose_workflow(named)
        self._unplaced: list[str] = []
        self._in_use: set[str] = set()

    @property
    def workflow_file(self) -> str:
        return "evaluate" if self.workflow == models.UNKNOWN else self.workflow

    def settings_over(self, below: dict[str, Any]) -> dict[str, Any]:
        """Give the composed settings `below` the file's names for the models, and return what goes over them."""
        if self.workflow_file in models.NEEDS:  # a user's own workflow names the models itself
            names = models.model_names(self.models, self.workflow)
            models.rename_models(below, names, [model.name for model in self.models])
        layer, workflow = self.layer, below["workflow"]
        workflow["name"] = self.workflow
        for model in self.models:
            layer.set(f"models.{model.name}", {})
            models.translate_model(model, layer)
        order = [*models.ROLES, None]
        models.translate_paths(sorted(self.models, key=lambda model: order.index(model.role)), layer)
        self._run.translate(self.workflow, below)
        self._in_use = models.models_in_use(workflow)
        if self._in_use.intersection(rewards := look_up(layer.settings, "algorithm.rewards") or ()):
            self._in_use.update(rewards)
        for model in self.models:
            if model.name not in self._in_use and self._named and (model.role or self._named not in models.NEEDS):
                layer.note("differs", f"left out, as {self.workflow} has no use for it", model.name)
            elif model.name not in self._in_use:
                models.hold_place(workflow, model)
                self._unplaced.append(model.name)
            layer.account_for(model.keys, model.name, model.trains)
        for section in (self._run.runtime, self._environment, self._others):
            layer.account_for(section)
        return layer.settings

    def finish(self, config: Config) -> None:
        """Note what a run still lacks after the command line's overrides, and print the report."""
        config.workflow.blockers = self._blockers(config)
        names = ", ".join(m.name + (f" as {m.role}" if m.role not in (m.name, None) else "") for m in self.models)
        how = "" if self._named or self.workflow == models.UNKNOWN else " (inferred; workflow=NAME names another)"
        report = self.layer.report(
            f"ChatLearn: {self.reader.entry}\n  Workflow {self.workflow}{how}: {names}", len(self.models)
        )
        if config.workflow.blockers:
            report += "\n  Needed for a run" + "".join(f"\n    {line}" for line in config.workflow.blockers)
        print(scrub(report, config), end="\n\n", file=sys.stderr)

    def _choose_workflow(self, named: str | None) -> str:
        run = self._run
        engine = run.agreed("ppo_policy", str, "trainer_engine") or ""
        group = run.agreed("policy", int, "num_inference_per_prompt") or 1
        compared = run.agreed("ppo_policy", int, "train_to_compare_num_responses") or 1
        inferred = models.infer_workflow(self.models, [engine, self.reader.entry.stem], group, compared)
        held = [model.role for model in self.models]
        if missing := [role for role in models.NEEDS.get(named or "", ()) if role not in held]:
            raise Refusal(
                f"The workflow '{named}' needs models that {self.reader.entry} lacks: {', '.join(missing)}. "
                f"Its own workflow is '{inferred}'.\nUse `python -m flows.train`, or give a model its role with "
                "chatlearn.roles.NAME=ROLE."
            )
        if engine not in ("", "rlhf", named or inferred):
            self.layer.note("replaced", f"trainer_engine={engine} by the workflow {named or inferred}")
        return named or inferred

    def _blockers(self, config: Config) -> list[str]:
        found: dict[str, str] = {}  # by cause, so that models with the same weights are named once
        if self._unplaced or self.workflow == models.UNKNOWN:
            found["roles"] = (
                f"No known workflow has a use for {', '.join(self._unplaced) or 'just these models'}. Name one with "
                "workflow=NAME, or give a model its role with chatlearn.roles.NAME=ROLE."
            )
        for model in (model for model in self.models if model.name in self._in_use and model.name in config.models):
            settings, key = config.models[model.name], f"models.{model.name}"
            if work := left_to_carry_over(model.name, settings):
                found.setdefault(key if settings.is_callable else str(settings.path), work)
            elif not (settings.is_callable or settings.path) and (variable := model.keys.unset(*models.PATH_KEYS)):
                found.setdefault(
                    variable, f"{key} has no weights. Export the variable '{variable}', or set {key}.path."
                )
        trains = bool(config.workflow.stages)
        if not (config.runtime.data_path or (config.runtime.eval_data_path and not trains)):
            name = "data_path" if trains else "eval_data_path"
            if variable := self._run.runtime.unset(name):
                found[name] = f"There is no data. Export the variable '{variable}', or set runtime.{name}."
        return list(found.values())


def left_to_carry_over(name: str, settings: ModelConfig) -> str | None:
    """Return what the user must do for a model that is still ChatLearn's own. It can be planned, but not loaded."""
    key = f"models.{name}"
    if settings.function == models.NO_FUNCTION and not settings.url:
        return f"{key} is a Python class in ChatLearn. Set {key}.function=FILE.py:NAME, or {key}.url."
    if not settings.is_callable and settings.path and _is_megatron(settings.path):
        return (
            f"{key}: {settings.path!r} is a Megatron checkpoint. Convert it to Hugging Face's format, with "
            f"ChatLearn's chatlearn/tools/megatron_to_hf.py, and set {key}.path to the result."
        )
    return None


def _is_megatron(path: str) -> bool:
    found = any(glob.glob(pattern, root_dir=path) for pattern in MEGATRON_FILES)
    return found and not os.path.isfile(os.path.join(path, "config.json"))


def _options(options: Sequence[Override]) -> tuple[str, str | None, dict[str, str]]:
    given = {option.key: option.value for option in options}
    file, save_as = given.pop("chatlearn", None), given.pop("chatlearn.save_as", None)
    for key in given:
        if not key.startswith("chatlearn.roles."):
            raise Refusal(f"There is no setting '{key}'. {suggest(key, ['chatlearn.save_as', 'chatlearn.roles.NAME'])}")
    if not file:
        raise Refusal("Name ChatLearn's entry file: chatlearn=FILE.")
    named_roles = {key.removeprefix("chatlearn.roles."): str(role) for key, role in given.items()}
    return str(file), str(save_as) if save_as else None, named_roles


def save_experiment(settings: Any, config: Config, names: list[str], target: str) -> str:
    """Write an experiment file that needs no ChatLearn, and say how to use it. `settings` are `config` unresolved."""
    defaults = asdict(Config())
    defaults["models"] = dict.fromkeys(settings["models"], asdict(ModelConfig()))
    for graph in ("stages", "eval"):
        defaults["workflow"][graph] = dict.fromkeys(settings["workflow"][graph], asdict(StageConfig()))
    tree = _changed(settings, defaults)
    # conf/config.yaml has values of its own for these.
    tree.setdefault("runtime", {})["colocation"] = settings["runtime"]["colocation"]
    for name in (name for name in names if name in settings["models"]):
        model = settings["models"][name]
        kept = {key: model[key] for key in ("path", "dtype")}
        tree.setdefault("models", {})[name] = kept | _changed(model, defaults["models"][name])
    if any(name.startswith("unknown_") for name in (*config.workflow.stages, *config.workflow.eval)):
        tree["workflow"]["blockers"] = literal(["Write the stages named `unknown_...`, then remove workflow.blockers."])
    body = yaml.safe_dump({"defaults": [{"override /workflow": None}, "_self_"], **tree}, sort_keys=False)
    file, text = Path(target).expanduser().absolute(), HEADER + scrub(body, config)
    try:
        if file.exists() and file.read_bytes() != text.encode():
            raise Refusal(f"chatlearn.save_as names '{file}', which exists. Remove it, or choose another name.")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(text.encode())
    except OSError as error:
        raise Refusal(f"'{file}' cannot be written: {error.strerror}.") from error
    if (file.parent.name, file.suffix) == ("experiment", ".yaml"):
        return f"Wrote {file}. Use it with: --config-dir {file.parent.parent} +experiment={file.stem}"
    return f"Wrote {file}. As DIR/experiment/NAME.yaml, it is used with: --config-dir DIR +experiment=NAME"


def _changed(tree: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _changed(value, defaults[key]) if isinstance(value, dict) and defaults.get(key) else value
        for key, value in tree.items()
        if key not in defaults or value != defaults[key]
    }
