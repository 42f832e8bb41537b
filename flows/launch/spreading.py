"""This module spreads a run's rollouts over the nodes of its cluster, with the code that the run has copied."""

import logging
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace

from conf.errors import Refusal
from conf.schema import Config
from flows.runtime.inputs import ResolvedRun
from stages.processes.host import Surroundings
from stages.processes.remote import Cluster
from stages.rollout.room import takes_rollouts, why_on_the_driver
from stages.rollout.spread import Spread

# These variables describe a machine, a login or a process, so each node keeps its own.
OF_THE_MACHINE = re.compile(
    r"PATH|HOME|HOST(NAME)?|USER|LOGNAME|SHELL|(OLD)?PWD|TMP(DIR)?|TEMP|DISPLAY|VIRTUAL_ENV|PYTHON(PATH|HOME|USERBASE)"
    r"|(LD|XDG|SSH|DBUS|CONDA|RAY|SLURM|SLURMD|PMIX?|KUBERNETES|CUDA|NVIDIA|NCCL|GLOO|PREFECT)_.*"
)
log = logging.getLogger("rota")


@contextmanager
def spread_over(cluster: Cluster, run: ResolvedRun) -> Iterator[None]:
    """Have the nodes load each task's code while the workers start. The run directory must hold its copies."""
    variables = {name: value for name, value in os.environ.items() if not OF_THE_MACHINE.fullmatch(name)}
    surroundings = Surroundings(variables, os.getcwd(), str(run.directory.path / "code"))
    machines = run.plan.hardware.machines
    with ExitStack() as stack:
        for task, code in run.turns.codes.items() if run.turns else ():
            if reason := why_on_the_driver(code.config):
                if len(machines) > 1:
                    log.info("The rollouts%s stay on the driver's node: %s.", task and f" of '{task}'", reason)
                continue
            if not any(takes_rollouts(code.config, node) for node in machines):
                raise Refusal(
                    f"rollout.nodes is '{code.settings.nodes}', and no node with CPUs has a Ray resource of that name. "
                    "The other values are auto, all and driver."
                )
            job = code.job_for(_with_copies(code.config, run.code.references))
            stack.enter_context(closing(Spread(code, cluster, job, surroundings)))
        yield


def _with_copies(config: Config, copies: Mapping[str, str]) -> Config:
    """Return the settings with the run's copy of each file of code, since only the driver may see the original."""
    rollout, sandbox = config.rollout, config.sandbox
    rollout = replace(
        rollout,
        tools=[copies.get(tool, tool) for tool in rollout.tools],
        environment=rollout.environment and copies.get(rollout.environment, rollout.environment),
        agent=rollout.agent and copies.get(rollout.agent, rollout.agent),
    )
    sandbox = replace(sandbox, backend=copies.get(sandbox.backend, sandbox.backend))
    return replace(config, rollout=rollout, sandbox=sandbox)
