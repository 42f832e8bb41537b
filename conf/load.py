"""From Hydra overrides, or from a run's stored settings, to a checked `Config`.

Hydra composes the files. The result is laid over the schema, then a ChatLearn file's settings if one is named, and
the command line's values over that.
"""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, get_origin

from omegaconf import DictConfig, OmegaConf

from conf.catalog import CONF_DIR, shipped_settings
from conf.chatlearn.experiment import save_experiment
from conf.chatlearn.importer import Importer, is_option
from conf.check import check_ranges, check_reach
from conf.compose import GROUPS, Sources, compose, run_directory, with_time
from conf.environment import noting_variables
from conf.errors import Refusal, suggest
from conf.experiment_data import leave_the_experiments_data, remove_marks
from conf.explain import explained
from conf.given import given_settings, note_given
from conf.interpolations import check_interpolations
from conf.judges import settle_judges
from conf.keys import flattened, type_of
from conf.links import find_links, with_links
from conf.mappings import overrides_of
from conf.other_names import refuse_other_names
from conf.overrides import Override, apply_override, parse_override
from conf.own_keys import find_own_keys, require_known, schema_with, without_own_keys
from conf.paths import anchor_paths
from conf.schema import Config
from conf.schema.rollout import PROMPT_OF_THE_ENVIRONMENT

Settings = Sequence[str | Mapping[str, Any]] | Mapping[str, Any]


def load_config(
    overrides: Settings = (),
    config_dir: str | None = None,
    workflow: str | None = None,
    *,
    config_path: str | None = None,
    config_name: str | None = None,
) -> Config:
    """The settings for Hydra's `overrides`, or for a dict of them, nested or with dotted keys.

    An entry point that stands for one workflow names it in `workflow`. The others are Hydra's flags of those names.
    """
    return load_settings(overrides, Sources(config_dir, config_path, config_name), workflow)


def load_settings(overrides: Settings, sources: Sources, workflow: str | None, sweeping: bool = False) -> Config:
    with noting_variables() as variables, explained():
        choices, values = _split(overrides, sources, sweeping)  # it resolves what a Hydra program hands over
        if any(map(is_option, values)):
            return _import(choices, values, sources, workflow, variables)
        composed = _composed(choices, sources, workflow, sweeping)
        shipped = remove_marks(composed)
        config = _checked(_merged([composed], values), variables)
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
    """A run's stored settings, with `overrides` on top. A setting that is newer than the run takes its default."""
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
        tree = _merged([with_links(stored)], values)
        config = _checked(tree, variables, has_its_weights=bool(stored["algorithm"].get("rewards")))
    note_given(config, values)
    return config


def swept_in_files(overrides: Sequence[str], sources: Sources, workflow: str | None) -> list[str]:
    """`hydra.sweeper.params`, as overrides."""
    with explained():
        _, hydra = compose(list(_split(overrides, sources, sweeping=True)[0].values()), sources, workflow)
    return [f"{key}={values}" for key, values in (hydra["sweeper"].get("params") or {}).items()]


def options(group: str, config_dir: str | None = None) -> list[str]:
    """The names that a group offers, such as the shipped experiments."""
    return Sources(config_dir).options(group)


def _split(overrides: Settings, sources: Sources, sweeping: bool = False) -> tuple[dict[str, Override], list[Override]]:
    """The choices among the groups' files, and the values."""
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


def _composed(
    choices: dict[str, Override], sources: Sources, workflow: str | None, sweeping: bool = False
) -> dict[Any, Any]:
    tree, hydra = compose(list(choices.values()), sources, workflow)
    if folder := run_directory(hydra, sweeping):
        tree["runtime"].setdefault("output_dir", folder)
    return tree


def _import(
    choices: dict[str, Override],
    values: list[Override],
    sources: Sources,
    workflow: str | None,
    variables: dict[str, str],
) -> Config:
    importer = Importer(values, choices["workflow"].value if "workflow" in choices else workflow)
    below = _composed({**choices, "workflow": Override("workflow", importer.workflow_file)}, sources, None)
    remove_marks(below)
    layer = importer.settings_over(below)
    tree = _merged([below, layer], [override for override in values if not is_option(override)])
    config = _checked(tree, variables)
    importer.finish(config)
    note_given(config, [override for override in values if not is_option(override)], layer)
    if importer.save_as:
        names = [model.name for model in importer.models]
        print(save_experiment(OmegaConf.to_container(tree), config, names, importer.save_as), file=sys.stderr)
    return config


def _merged(layers: list[dict[str, Any]], overrides: list[Override]) -> DictConfig:
    own_keys = find_own_keys(layers, overrides)
    given = [key for layer in (*layers, *({one.key: one.value} for one in overrides)) for key, _ in flattened(layer)]
    workflow = layers[0].get("workflow", {}).get("name")
    refuse_other_names((key for key in given if key.split(".")[0] not in own_keys), workflow)
    tree = schema_with(own_keys)
    tree.merge_with(*layers)
    for override in overrides:
        with explained(override.key):
            if override.key.split(".")[0] in own_keys:
                require_known(tree, override)
            apply_override(tree, _as_a_list_if_due(override))
    if any(override.key == "runtime.num_episode" for override in overrides):
        if any(override.key == "runtime.num_data_epochs" and override.value for override in overrides):
            raise Refusal("runtime.num_episode and runtime.num_data_epochs both say how long to train. Give one.")
        tree.runtime.num_data_epochs = None  # that of a file, or of the stored run, gives way
    return tree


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


def _as_a_list_if_due(override: Override) -> Override:
    """One text stands for a list of one. With a comma it might be one or several, so it must be spelt out."""
    key, value = override.key, override.value
    if get_origin(type_of(key)) is dict and value and not isinstance(value, dict) and "${" not in str(value):
        raise Refusal(f"{key} gives each entry a name. Write {key}.NAME=VALUE for each.")
    if get_origin(type_of(key)) is not list or override.removes or not isinstance(value, str | int | float):
        return override
    if str(value).startswith("${"):
        return override
    if type_of(key) != list[str] or value == "" or "," in str(value):
        raise Refusal(f"{key} is a list. Write it as {key}=[A,B], with quotes around a text that has a comma.")
    return replace(override, value=[value])


def _checked(tree: DictConfig, variables: dict[str, str], has_its_weights: bool = False) -> Config:
    """Resolve and check `tree`. `variables` is what `noting_variables` yields, which grows as the tree is resolved."""
    unresolved: Any = OmegaConf.to_container(tree)
    check_interpolations(unresolved)
    implied_rewards = [] if has_its_weights else _add_the_first_reward(tree)
    config = without_own_keys(OmegaConf.to_object(tree))
    config.from_environment, config.implied_rewards = dict(variables), implied_rewards
    config.workflow.links = find_links(unresolved, "workflow")
    check_ranges(config)
    if config.rollout.environment and not config.runtime.data_path and config.workflow.stages:
        config.runtime.data_path = PROMPT_OF_THE_ENVIRONMENT
    anchor_paths(config)
    settle_judges(config)
    _share_sources(config)
    return config


def _add_up_the_limits(config: Config) -> None:
    """The user's limits on a prompt and on a response together limit a row whose response is given."""
    data = config.data
    if config.workflow.data == "prompts" or data.max_tokens or not data.max_prompt_tokens:
        return
    if "sampling.max_new_tokens" in given_settings(config):
        data.max_tokens = data.max_prompt_tokens + config.sampling.max_new_tokens


def _share_sources(config: Config) -> None:
    """The reference and the trainer follow the policy's `path`, so they follow its revision and its trust too."""
    for model in config.models.values():
        alike = [other for other in config.models.values() if other.path == model.path]
        model.revision = model.revision or next((other.revision for other in alike if other.revision), None)
        model.trust_remote_code = any(other.trust_remote_code for other in alike)
