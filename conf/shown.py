"""`--cfg job`: the settings as YAML, which `--config-name` reads back."""

from typing import Any

from omegaconf import OmegaConf

from conf.compose import CONF_DIR
from conf.errors import Refusal
from conf.links import find_links, with_links
from conf.schema import Config
from conf.secrets import public_settings


def as_yaml(config: Config, resolve: bool = False, package: str | None = None) -> str:
    """Unless `resolve`, a setting that follows another is shown as `${...}`, so that it goes on following it."""
    settings = public_settings(config)
    if not resolve:
        base: Any = OmegaConf.to_container(OmegaConf.load(CONF_DIR / "config.yaml"))
        links = dict(find_links(base["models"], "models")) | config.workflow.links
        settings = with_links(settings | {"workflow": settings["workflow"] | {"links": links}})
    settings["workflow"]["links"] = {}
    shown: Any = settings
    for name in package.split(".") if package else ():
        if not isinstance(shown, dict) or name not in shown:
            raise Refusal(f"--package names '{package}', which is no section or setting.")
        shown = shown[name]
    return OmegaConf.to_yaml(shown) if isinstance(shown, dict | list) else f"{shown}\n"
