"""A user's files may hold keys of their own, such as `lr` or `model.name`, for settings to refer to by `${...}`."""

from dataclasses import field, fields, make_dataclass
from typing import Any

from omegaconf import DictConfig, OmegaConf

from conf.errors import Refusal, suggest
from conf.interpolations import REFERENCE
from conf.keys import flattened, kind_of
from conf.overrides import Override
from conf.schema import Config


def find_own_keys(layers: list[dict[str, Any]], overrides: list[Override]) -> list[str]:
    """One that nothing refers to is a mistake, and is refused as any unknown setting is."""
    text = repr([*layers, *(override.value for override in overrides)])
    referred = {key.split(".")[0].split("[")[0] for dots, key in REFERENCE.findall(text) if not dots}
    names = {str(name) for layer in layers for name in layer}
    return sorted(name for name in names & referred if not kind_of(name) and name.isidentifier())


def schema_with(own_keys: list[str]) -> DictConfig:
    members: list[Any] = [(name, Any, field(default=None)) for name in own_keys]
    tree: DictConfig = OmegaConf.structured(make_dataclass("Config", members, bases=(Config,)) if members else Config)
    return tree


def require_known(tree: DictConfig, override: Override) -> None:
    """No schema would catch a misspelt key of the user's own."""
    plain: Any = OmegaConf.to_container(tree)
    root = override.key.split(".")[0]
    known = [key for key, _ in flattened({root: plain[root]})]
    if not override.adds and not any(f"{key}.".startswith(f"{override.key}.") for key in known):
        raise Refusal(f"Your files have no '{override.key}'. {suggest(override.key, known)}")


def without_own_keys(config: Any) -> Config:
    return Config(**{item.name: getattr(config, item.name) for item in fields(Config)})
