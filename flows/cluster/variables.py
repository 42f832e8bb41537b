"""This module picks the variables of the driver's shell that workers get.

A worker inherits the environment of its node's raylet, not the driver's. These variables reach it as the argument of a
call, since Ray would store a `runtime_env` with the actor, for every client of the cluster to read.
"""

import os
from collections.abc import Iterable

from conf.schema import Config
from stages.rewards.keys import variables_of

HUB_PREFIXES = ("HF_", "HUGGINGFACE_", "HUGGING_FACE_", "TRANSFORMERS_")
HUB_PLACES = ("_HOME", "_CACHE", "_PATH")
PASSED_ON = ("OMP_NUM_THREADS", "ROTA_SGLANG_PYTHON")


def worker_variables(config: Config, models: Iterable[str]) -> dict[str, str]:
    """Return the variables for the workers that hold `models`. A reward's key goes only to that reward's workers."""
    named = [name for model in models for name in variables_of(config.models[model])]
    variables = _hub_variables() | {name: os.environ[name] for name in (*PASSED_ON, *named) if name in os.environ}
    if config.cluster.address:
        return _hub_login() | variables
    return variables | {"HOME": os.path.expanduser("~")}  # Ray's own processes have a scratch one


def _hub_variables() -> dict[str, str]:
    variables = {name: value for name, value in os.environ.items() if name.startswith(HUB_PREFIXES)}
    for name, value in variables.items():
        if value and name.endswith(HUB_PLACES):  # a worker has another working folder, and may have another home
            variables[name] = os.path.abspath(os.path.expandvars(os.path.expanduser(value)))
    return variables


def _hub_login() -> dict[str, str]:
    """Return the token that `hf auth login` stored on this machine."""
    from huggingface_hub import get_token

    token = get_token()
    return {"HF_TOKEN": token} if token else {}
