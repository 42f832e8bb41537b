"""Turns the errors of Hydra and OmegaConf into a few lines that name the setting and the fix."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import is_dataclass

from hydra.errors import HydraException
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException
from yaml import YAMLError

from conf.errors import Refusal, suggest
from conf.schema.setting import members

JUDGES_PLACE = re.compile(r"(models\.\w+)\.judge\.(url|base_url|api_base|endpoint|path)")
UNSET_VARIABLE = re.compile(r"Environment variable '(.+)' not found")


@contextmanager
def explained(what: str = "The settings do not load") -> Iterator[None]:
    try:
        yield
    except OmegaConfBaseException as error:
        raise Refusal(_explain(error, what)) from error
    except (HydraException, YAMLError, OSError, ValueError, TypeError, RecursionError) as error:
        raise Refusal(f"{what}: " + str(error).split("\n\n")[0].strip()) from error


def _explain(error: OmegaConfBaseException, what: str) -> str:
    if isinstance(error, ConfigAttributeError | ConfigKeyError) and is_dataclass(error.object_type):
        siblings = [item.name for item in members(error.object_type)]
        if found := JUDGES_PLACE.fullmatch(str(error.full_key)):
            return f"There is no setting '{error.full_key}'. A judge is the model at {found[1]}.url or {found[1]}.path."
        return f"There is no setting '{error.full_key}'. {suggest(str(error.key), siblings)}"
    unset = UNSET_VARIABLE.search(str(error))
    if unset:
        return f"{error.full_key or what} takes its value from the variable {unset[1]}, which is not set. Export it."
    return f"{error.full_key or what}: {str(error).splitlines()[0]}"
