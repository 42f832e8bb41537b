"""Turns the errors of Hydra and OmegaConf into a few lines that name the setting and the mend."""

import re
from dataclasses import fields, is_dataclass
from difflib import get_close_matches
from pathlib import Path

from omegaconf import OmegaConf
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

from conf.schema import Config, ModelConfig
from conf.schema.setting import walk


def explain(error: BaseException) -> str:
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    detail = next((link for link in chain if isinstance(link, OmegaConfBaseException) and link.full_key), None)
    if detail is None:
        return "The settings do not load: " + str(error).split("\n\n")[0].strip()
    key = str(detail.full_key)
    if not isinstance(detail, ConfigAttributeError | ConfigKeyError):
        return f"{key}: {str(detail).splitlines()[0]}"
    if typed := re.search(r"Could not override '([^']+)'", str(error)):
        key = typed[1]
    if is_dataclass(detail.object_type):
        siblings = [item.name for item in fields(detail.object_type)]
        close = get_close_matches(key, _known_keys(), n=1, cutoff=0.75)
        mend = f"Did you mean '{close[0]}'?" if close else f"Beside it are: {', '.join(siblings)}."
        return f"There is no setting '{key}'. {mend}"
    close = get_close_matches(key, _known_keys(), n=1, cutoff=0.85)
    guess = f"Did you mean '{close[0]}'? " if close else ""
    return f"There is no entry '{detail.full_key}'. {guess}To add one, write +{key}=..."


def _known_keys() -> list[str]:
    names = OmegaConf.load(Path(__file__).with_name("config.yaml")).models
    return [key for key, _, _ in walk(Config(models={name: ModelConfig() for name in names}))]
