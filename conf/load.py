"""From Hydra overrides, or from a run's stored settings, to a checked `Config`.

Hydra composes the files. The result is laid over the schema, then a ChatLearn file's settings if one is named, and
the command line's values over that.
"""

import re
import sys
import time
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from omegaconf import DictConfig, OmegaConf

from conf.chatlearn.experiment import save_experiment
from conf.chatlearn.importer import Importer, is_option
from conf.check import check_ranges, check_reach
from conf.errors import Refusal, suggest
from conf.explain import explained
from conf.interpolations import check_interpolations
from conf.judges import settle_judges
from conf.links import find_links, with_links
from conf.overrides import Override, apply_override, parse_override, quoted
from conf.paths import anchor_paths
from conf.schema import Config
from conf.user_files import SCHEME, SUFFIXES

CONF_DIR = Path(__file__).parent
DEFAULT_WORKFLOW = "ppo"
GROUPS = ("workflow", "experiment", "cluster", "network")


def load_config(overrides: Sequence[str] = (), config_dir: str | None = None, workflow: str | None = None) -> Config:
    """The settings for Hydra's `overrides`. An entry point that stands for one workflow names it in `workflow`."""
    choices, values = _split(overrides, config_dir)
    with explained():
        if any(map(is_option, values)):
            return _import(choices, values, config_dir, workflow)
        config = _checked(_merged([_compose(choices, config_dir, workflow)], values))
    check_reach(config, (override.key for override in values))
    if workflow and "workflow" not in choices and config.workflow.name != workflow:
        raise Refusal(
            f"These settings are for the workflow '{config.workflow.name}', and this command runs '{workflow}'.\n"
            f"Use `python -m flows.train`, or add workflow={workflow} to run it all the same."
        )
    return config


def reload_config(stored: dict[str, Any], overrides: Sequence[str] = ()) -> Config:
    """A run's stored settings, with `overrides` on top. A setting that is newer than the run takes its default."""
    choices, values = _split(overrides, None)
    if any(map(is_option, values)):
        print("The run has stored the settings from its ChatLearn file, which is not read again.", file=sys.stderr)
        values = [override for override in values if not is_option(override)]
    for group, name in choices.items():
        if group not in ("cluster", "network"):
            raise Refusal(f"A resumed run keeps its {group}. Give the settings that should change, one by one.")
        kept = {"address": stored[group]["address"]} if group == "cluster" else {}
        stored = {**stored, group: OmegaConf.merge(kept, OmegaConf.load(CONF_DIR / group / f"{name}.yaml"))}
    with explained():
        return _checked(_merged([with_links(stored)], values))


def options(group: str, config_dir: str | None = None) -> list[str]:
    """The names that a group offers, such as the shipped experiments."""
    folders = [root / group for root in (CONF_DIR, *([Path(config_dir).expanduser()] if config_dir else []))]
    files = [file.relative_to(folder) for folder in folders for file in folder.rglob("*") if file.suffix in SUFFIXES]
    return sorted({str(file.with_suffix("")) for file in files})


def _split(overrides: Sequence[str], config_dir: str | None) -> tuple[dict[str, str], list[Override]]:
    """The choices among the groups' files, and the values."""
    if config_dir and not Path(config_dir).expanduser().is_dir():
        raise Refusal(f"--config-dir names '{config_dir}', which is not a folder.")
    parsed = [parse_override(text) for text in overrides]
    parsed = [
        Override("runtime.output_dir", _with_time(one.value)) if one.key == "hydra.run.dir" else one for one in parsed
    ]
    choices = {override.key: str(override.value) for override in parsed if override.key in GROUPS}
    for group, name in choices.items():
        if name not in (known := options(group, config_dir)):
            raise Refusal(f"There is no {group} '{name}'. {suggest(name, known)}")
    return choices, [override for override in parsed if override.key not in GROUPS]


def _compose(choices: dict[str, str], config_dir: str | None, workflow: str | None) -> dict[Any, Any]:
    overrides = [f"{'+' if group == 'experiment' else ''}{group}={quoted(name)}" for group, name in choices.items()]
    if config_dir:
        overrides.append(f"hydra.searchpath=[{quoted(f'{SCHEME}://{Path(config_dir).expanduser().resolve()}')}]")
    ConfigStore.instance().store(
        "entry", {"defaults": ["config", {"workflow": workflow or DEFAULT_WORKFLOW}, "_self_"]}
    )
    with warnings.catch_warnings(), initialize_config_dir(str(CONF_DIR), version_base="1.3"):
        warnings.simplefilter("ignore")
        tree: Any = OmegaConf.to_container(compose("entry", overrides, return_hydra_config=True))
    hydra = tree.pop("hydra")
    chosen = hydra["runtime"]["choices"]
    if folder := _run_directory(hydra):
        tree["runtime"].setdefault("output_dir", folder)
    if "experiment" in tree:
        raise Refusal(f"The experiment '{chosen['experiment']}' must start with the line `# @package _global_`.")
    if chosen["workflow"]:  # an experiment may hold its own
        tree.setdefault("workflow", {})["name"] = chosen["workflow"]
    if experiment := chosen.get("experiment"):
        tree["runtime"].setdefault("exp_name", experiment)
    return dict(tree)


def _run_directory(hydra: dict[str, Any]) -> str:
    """`hydra.run.dir` is the one setting of Hydra's own that means something here."""
    idle = {f"job.{key}": hydra["job"][key] for key in ("chdir", "env_set", "env_copy")}
    idle |= {"sweeper.params": hydra["sweeper"].get("params"), "callbacks": hydra["callbacks"]}
    if name := next((name for name, value in idle.items() if value), None):
        raise Refusal(f"hydra.{name} would do nothing: Hydra composes the settings, and runs no job. Remove it.")
    return _with_time(hydra["run"]["dir"])


def _with_time(folder: str) -> str:
    """Hydra's `${now:FORMAT}` exists only while it runs a job."""
    return re.sub(r"\$\{now:([^}]*)\}", lambda match: time.strftime(match[1]), str(folder))


def _import(choices: dict[str, str], values: list[Override], config_dir: str | None, workflow: str | None) -> Config:
    importer = Importer(values, choices.get("workflow", workflow))
    below = _compose({**choices, "workflow": importer.workflow_file}, config_dir, None)
    layer = importer.settings_over(below)
    tree = _merged([below, layer], [override for override in values if not is_option(override)])
    config = _checked(tree)
    importer.finish(config)
    if importer.save_as:
        names = [model.name for model in importer.models]
        print(save_experiment(OmegaConf.to_container(tree), config, names, importer.save_as), file=sys.stderr)
    return config


def _merged(layers: list[dict[str, Any]], overrides: list[Override]) -> DictConfig:
    tree: DictConfig = OmegaConf.structured(Config)
    tree.merge_with(*layers)
    for override in overrides:
        with explained(override.key):
            apply_override(tree, override)
    if any(override.key == "runtime.num_episode" for override in overrides):
        if any(override.key == "runtime.num_data_epochs" and override.value for override in overrides):
            raise Refusal("runtime.num_episode and runtime.num_data_epochs both say how long to train. Give one.")
        tree.runtime.num_data_epochs = None  # that of a file, or of the stored run, gives way
    return tree


def _checked(tree: DictConfig) -> Config:
    unresolved: Any = OmegaConf.to_container(tree)
    check_interpolations(unresolved)
    config = OmegaConf.to_object(tree)
    assert isinstance(config, Config)
    config.workflow.links = dict(find_links(unresolved["workflow"], "workflow"))
    check_ranges(config)
    anchor_paths(config)
    settle_judges(config)
    _share_sources(config)
    return config


def _share_sources(config: Config) -> None:
    """The reference and the trainer follow the policy's `path`, so they follow its revision and its trust too."""
    for model in config.models.values():
        alike = [other for other in config.models.values() if other.path == model.path]
        model.revision = model.revision or next((other.revision for other in alike if other.revision), None)
        model.trust_remote_code = any(other.trust_remote_code for other in alike)
