"""`--cfg job`: the settings as YAML, which `--config-name` reads back."""

from omegaconf import OmegaConf

from conf.catalog import CONF_DIR, shipped_settings
from conf.errors import Refusal
from conf.links import find_links, with_links
from conf.schema import Config
from conf.schema.setting import look_up
from conf.secrets import public_settings


def as_yaml(config: Config, resolve: bool = False, package: str | None = None) -> str:
    """Unless `resolve`, a setting that follows another is shown as `${...}`, so that it goes on following it."""
    settings = public_settings(config)
    if not resolve:
        links = find_links(shipped_settings(CONF_DIR / "config.yaml"), "models") | config.workflow.links
        settings = with_links(settings | {"workflow": settings["workflow"] | {"links": links}})
    settings["workflow"]["links"] = {}
    shown = look_up(settings, package, default=...) if package else settings
    if shown is ...:
        raise Refusal(f"--package names '{package}', which is no section or setting.")
    return OmegaConf.to_yaml(shown) if isinstance(shown, dict | list) else f"{shown}\n"
