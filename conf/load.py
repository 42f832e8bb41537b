"""From Hydra overrides, or from a run's stored settings, to a checked `Config`."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from conf.check import check_ranges
from conf.errors import Refusal, suggest
from conf.explain import explain
from conf.paths import anchor_paths
from conf.schema import Config

CONF_DIR = Path(__file__).parent
GROUPS = ("workflow", "experiment", "cluster", "network")


def load_config(overrides: Sequence[str] = (), config_dir: str | None = None, workflow: str | None = None) -> Config:
    """The settings for Hydra's `overrides`. An entry point that stands for one workflow names it in `workflow`."""
    overrides = [_normalised(override) for override in overrides]
    chosen = {key.lstrip("+"): value for key, _, value in (override.partition("=") for override in overrides)}
    for group in GROUPS:
        if group in chosen and chosen[group] not in (known := options(group, config_dir)):
            raise Refusal(f"There is no {group} '{chosen[group]}'. {suggest(chosen[group], known)}")
    tree = _compose(overrides, config_dir, workflow)
    config = _checked(tree)
    if workflow and "workflow" not in chosen and config.workflow.name != workflow:
        raise Refusal(
            f"These settings are for the workflow '{config.workflow.name}', and this command runs '{workflow}'.\n"
            f"Use `python -m flows.train`, or add workflow={workflow} to run it all the same."
        )
    return config


def reload_config(stored: dict[str, Any], overrides: Sequence[str] = ()) -> Config:
    """A run's stored settings, with `overrides` on top. A setting that is newer than the run takes its default."""
    with _explained():
        tree = OmegaConf.merge(OmegaConf.structured(Config), stored)
        for override in OverridesParser.create().parse_overrides([_normalised(item) for item in overrides]):
            key, value = override.key_or_group, override.value()
            if key in ("cluster", "network") and value in options(key):
                profile = OmegaConf.load(CONF_DIR / key / f"{value}.yaml")
                OmegaConf.update(tree, key, OmegaConf.merge(getattr(Config(), key), profile), merge=False)
            elif key in GROUPS:
                raise Refusal(f"A resumed run keeps its {key}. Give the settings that should change, one by one.")
            else:
                OmegaConf.update(tree, key, value)
    return _checked(tree)


def options(group: str, config_dir: str | None = None) -> list[str]:
    """The names that a group offers, such as the shipped experiments."""
    folders = [root / group for root in (CONF_DIR, *([Path(config_dir).expanduser()] if config_dir else []))]
    files = [file.relative_to(folder) for folder in folders for file in folder.rglob("*.yaml")]
    return sorted({str(file.with_suffix("")) for file in files})


def _compose(overrides: list[str], config_dir: str | None, workflow: str | None) -> DictConfig:
    if config_dir:
        folder = Path(config_dir).expanduser().resolve()
        if not folder.is_dir():
            raise Refusal(f"--config-dir names '{config_dir}', which is not a folder.")
        overrides = [*overrides, f"hydra.searchpath=[{_quoted(f'file://{folder}')}]"]
    store = ConfigStore.instance()
    store.store("schema", Config)
    store.store("entry", {"defaults": ["config", "_self_", *([{"override workflow": workflow}] if workflow else [])]})
    with _explained(), warnings.catch_warnings(), initialize_config_dir(str(CONF_DIR), version_base="1.3"):
        warnings.simplefilter("ignore")
        tree = compose("entry", overrides, return_hydra_config=True)
        choices = tree.hydra.runtime.choices
        tree.workflow.name = choices.workflow
        if choices.get("experiment") and tree.runtime.exp_name == Config().runtime.exp_name:
            tree.runtime.exp_name = choices.experiment
        return OmegaConf.masked_copy(tree, [str(key) for key in tree if key != "hydra"])


def _checked(tree: Any) -> Config:
    with _explained():
        # Hydra's `+key=value` adds any key. A second merge finds those that the schema lacks.
        config = OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(Config), OmegaConf.to_container(tree)))
    assert isinstance(config, Config)
    check_ranges(config)
    anchor_paths(config)
    return config


def _normalised(override: str) -> str:
    """Quotes a value that Hydra's grammar would reject or take for a sweep, such as a path with an accent."""
    key, equals, value = override.partition("=")
    if not equals and not key.startswith("~"):
        raise Refusal(f"'{override}' is not a setting. Write key=value, such as runtime.num_episode=10.")
    if key == "experiment":
        return f"+{override}"
    try:
        if not OverridesParser.create().parse_override(override).is_sweep_override():
            return override
    except HydraException:
        if value.startswith(("[", "{")):
            raise Refusal(f"The value of '{key}' is not a well-formed list or mapping.") from None
    return f"{key}={_quoted(value)}"


def _quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException, YAMLError, OSError, ValueError) as error:
        raise Refusal(explain(error)) from error
