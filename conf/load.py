"""This module makes a checked `Config` of Hydra's overrides, or of a run's stored settings.

Hydra composes the files. The result is laid over the schema, then a ChatLearn file's settings if one is named, and the
command line's values over that.
"""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from omegaconf import DictConfig, OmegaConf

from conf.catalog import CONF_DIR
from conf.chatlearn.importer import Importer, is_option, save_experiment
from conf.check import check_ranges, check_reach
from conf.errors import Refusal, suggest
from conf.given import given_settings, note_given, shipped_settings
from conf.keys import look_up
from conf.loading.completion import anchor_paths, leave_the_experiments_data, remove_marks, settle_judges, share_sources
from conf.loading.compose import GROUPS, Sources, compose, run_directory, with_time
from conf.loading.interpolations import check_interpolations, find_links, noting_variables, with_links
from conf.loading.overrides import Override, explained, merged_settings, overrides_of, parse_override
from conf.schema import Config
from conf.schema.setting import members
from conf.secrets import public_settings
from conf.tasks import add_up_task_limits

Settings = Sequence[str | Mapping[str, Any]] | Mapping[str, Any]
Choices = dict[str, Override]  # the overrides that choose among a group's files, by their keys


def load_config(
    overrides: Settings = (),
    config_dir: str | None = None,
    workflow: str | None = None,
    *,
    config_path: str | None = None,
    config_name: str | None = None,
) -> Config:
    """Return the settings for Hydra's `overrides`, or for a dict of them, nested or with dotted keys.

    A command that stands for one workflow names it in `workflow`. The other parameters are Hydra's flags.
    """
    return load_settings(overrides, Sources(config_dir, config_path, config_name), workflow)


def load_settings(overrides: Settings, sources: Sources, workflow: str | None, sweeping: bool = False) -> Config:
    with noting_variables() as variables, explained():
        choices, values = _split(overrides, sources, sweeping)  # it resolves what a Hydra program hands over
        if any(map(is_option, values)):
            return _import(choices, values, sources, workflow, variables)
        composed = _composed(choices, sources, workflow, sweeping)
        shipped = remove_marks(composed)
        config = _checked(merged_settings([composed], values), variables)
    note_given(config, values, composed)
    config.of_the_experiment = shipped
    leave_the_experiments_data(config)
    _add_up_the_limits(config)
    check_reach(config, (override.key for override in values))
    if workflow and "workflow" not in choices and config.workflow.name != workflow:
        raise Refusal(
            f"These settings are for the workflow '{config.workflow.name}', and this command runs '{workflow}'.\n"
            f"Use `python -m flows.train`, or add workflow={workflow} to run it all the same."
        )
    return config


def reload_config(stored: dict[str, Any], overrides: Sequence[str] = ()) -> Config:
    """Return a run's stored settings with `overrides` on top. A setting that is newer than the run has its default."""
    choices, values = _split(overrides, Sources())
    if any(map(is_option, values)):
        raise Refusal(
            "A stored run has its settings, and reads no ChatLearn file again. Give each change as key=value."
        )
    for group, choice in choices.items():
        if group not in ("cluster", "network"):
            raise Refusal(f"A resumed run keeps its {group}. Give the settings that should change, one by one.")
        kept = {"address": stored[group]["address"]} if group == "cluster" else {}
        stored = {**stored, group: kept | shipped_settings(CONF_DIR / group / f"{choice.value}.yaml")}
    with noting_variables() as variables, explained():
        tree = merged_settings([with_links(stored)], values)
        config = _checked(tree, variables, has_its_weights=bool(stored["algorithm"].get("rewards")))
    note_given(config, values)
    return config


def swept_in_files(overrides: Sequence[str], sources: Sources, workflow: str | None) -> list[str]:
    with explained():
        _, hydra = compose(list(_split(overrides, sources, sweeping=True)[0].values()), sources, workflow)
    return [f"{key}={values}" for key, values in (hydra["sweeper"].get("params") or {}).items()]


def options(group: str, config_dir: str | None = None) -> list[str]:
    return Sources(config_dir).options(group)


def _split(overrides: Settings, sources: Sources, sweeping: bool = False) -> tuple[Choices, list[Override]]:
    sources.check()
    parsed: list[Override] = []
    for given in [overrides] if isinstance(overrides, Mapping | str) else overrides:
        with explained():
            parsed += overrides_of(given) if isinstance(given, Mapping) else [parse_override(given)]
    choices, values = {}, []
    for override in parsed:
        if override.key in ("hydra.run.dir", *(["hydra.sweep.dir"] if sweeping else [])):
            values.append(Override("runtime.output_dir", with_time(override.value)))
        elif group := sources.group_of(override):
            choices[override.key] = _checked_choice(override, group, sources.options(group))
        else:
            values.append(override)
    return choices, values


def _checked_choice(choice: Override, group: str, known: list[str]) -> Override:
    is_own = group not in GROUPS
    if is_own and (choice.removes or choice.value is None):
        return replace(choice, removes=True)
    for name in map(str, choice.value if is_own and isinstance(choice.value, list) else [choice.value]):
        if name not in known:
            raise Refusal(f"There is no {group} '{name}'. {suggest(name, known)}")
    return choice


def _composed(choices: Choices, sources: Sources, workflow: str | None, sweeping: bool = False) -> dict[Any, Any]:
    tree, hydra = compose(list(choices.values()), sources, workflow)
    if folder := run_directory(hydra, sweeping):
        tree["runtime"].setdefault("output_dir", folder)
    return tree


def _import(
    choices: Choices, values: list[Override], sources: Sources, workflow: str | None, variables: dict[str, str]
) -> Config:
    importer = Importer(values, choices["workflow"].value if "workflow" in choices else workflow)
    below = _composed({**choices, "workflow": Override("workflow", importer.workflow_file)}, sources, None)
    remove_marks(below)
    layer = importer.settings_over(below)
    typed = [override for override in values if not is_option(override)]
    tree = merged_settings([below, layer], typed)
    config = _checked(tree, variables)
    importer.finish(config)
    note_given(config, typed, layer)
    _add_up_the_limits(config, even_by_default=bool(look_up(layer, "data.max_prompt_tokens")))
    if importer.save_as:
        tree.data.max_tokens = config.data.max_tokens
        names = [model.name for model in importer.models]
        print(save_experiment(OmegaConf.to_container(tree), config, names, importer.save_as), file=sys.stderr)
    return config


def _add_the_first_reward(tree: DictConfig) -> list[str]:
    """Give the workflow's own reward the weight 1 if `algorithm.rewards` names only further ones. Return its name."""
    workflow: Any = OmegaConf.to_container(tree.workflow)
    stages = [*workflow["stages"].values(), *workflow["eval"].values()]
    weights, added = tree.algorithm.rewards, []
    for name in (stage["model"] for stage in stages if stage["sum_of"] == "${algorithm.rewards}"):
        model = tree.models.get(name) if name and weights and name not in weights else None
        if model and (model.path or model.function or model.url or model.judge.rubric):
            tree.algorithm.rewards = weights = {name: 1.0, **weights}
            added.append(name)
    return added


def _checked(tree: DictConfig, variables: dict[str, str], has_its_weights: bool = False) -> Config:
    """Resolve and check `tree`. `variables` is what `noting_variables` yields, which grows as the tree is resolved."""
    unresolved: Any = OmegaConf.to_container(tree)
    check_interpolations(unresolved)
    implied_rewards = [] if has_its_weights else _add_the_first_reward(tree)
    with_own_keys = OmegaConf.to_object(tree)
    config = Config(**{section.name: getattr(with_own_keys, section.name) for section in members(Config)})
    config.from_environment, config.implied_rewards = dict(variables), implied_rewards
    config.workflow.links = find_links(unresolved, "workflow")
    check_ranges(config)
    if config.rollout.own_data and not (config.runtime.data_path or config.tasks) and config.workflow.stages:
        config.runtime.data_path = config.rollout.own_data
    anchor_paths(config)
    settle_judges(config)
    share_sources(config)
    return config


def _add_up_the_limits(config: Config, even_by_default: bool = False) -> None:
    """Limit a row whose response is given by the sum of the user's limits on a prompt and on a response."""
    data = config.data
    if config.workflow.data == "prompts" or data.max_tokens:
        return
    limits_responses = even_by_default or "sampling.max_new_tokens" in given_settings(config)
    add_up_task_limits(config, limits_responses)
    if data.max_prompt_tokens and limits_responses:
        data.max_tokens = data.max_prompt_tokens + config.sampling.max_new_tokens


def as_yaml(config: Config, resolve: bool = False, package: str | None = None) -> str:
    """Return YAML that `--config-name` reads back. Unless `resolve`, a setting that follows another is `${...}`."""
    settings = public_settings(config)
    if not resolve:
        links = find_links(shipped_settings(CONF_DIR / "config.yaml"), "models") | config.workflow.links
        settings = with_links(settings | {"workflow": settings["workflow"] | {"links": links}})
    settings["workflow"]["links"] = {}
    shown = look_up(settings, package, default=...) if package else settings
    if shown is ...:
        raise Refusal(f"--package names '{package}', which is no section or setting.")
    return OmegaConf.to_yaml(shown) if isinstance(shown, dict | list) else f"{shown}\n"
