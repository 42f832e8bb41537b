"""Before launch, this module tries the sandbox and Harbor's tasks, and makes sure that it shows no answers."""

import logging
from collections.abc import Iterable
from pathlib import Path

from conf.errors import Refusal
from conf.schema import Config
from conf.tasks import held_out_paths, training_paths
from stages.data.layouts import Example
from stages.engines.base import ModelSpec
from stages.rewards.code.checking import check_tests
from stages.rewards.code.reward import CodeReward
from stages.sandbox import SandboxAway
from stages.sandbox.backends import probe
from stages.sandbox.harbor.checking import check_tasks
from stages.sandbox.harbor.tasks import COLUMN
from stages.sandbox.mounts import visible_paths

log = logging.getLogger("rota")


def check_sandbox(config: Config, specs: Iterable[ModelSpec]) -> None:
    """Refuse a run whose sandbox does not work here, or would let the policy read what it is tested on."""
    if any(spec.settings.runs_code for spec in specs):
        probe(config.sandbox)
    elif not any(rollout.uses_a_sandbox for rollout in config.rollouts):  # a rollout's own process probes for those
        return
    sandbox = config.sandbox
    visible = visible_paths(sandbox) if sandbox.backend == "bubblewrap" else sandbox.read_only
    sources = [training_paths(config), *held_out_paths(config).values(), config.runtime.output_dir or "outputs"]
    sources += [rollout.harbor for rollout in config.rollouts]
    for source in (one for given in sources for one in (given if isinstance(given, list) else [given]) if one):
        path = Path(str(source)).resolve()
        is_local = path.exists() or Path(str(source)).is_absolute() or source == "outputs"
        shown = next((folder for folder in visible if _overlap(path, Path(folder).resolve())), None)
        if shown and is_local:
            raise Refusal(
                f"A program in the sandbox can read '{shown}', and so the answers in '{source}'.\n"
                "Move those, or name a narrower folder in sandbox.read_only."
            )


def _overlap(one: Path, other: Path) -> bool:
    return one.is_relative_to(other) or other.is_relative_to(one)


def check_code_rows(config: Config, spec: ModelSpec, source: str, examples: Iterable[Example]) -> None:
    """Refuse a set of rows on which the reward `code` would give right responses no reward."""
    if not spec.settings.runs_code:
        return
    reward = CodeReward(spec.settings.call)
    probe(config.sandbox)
    try:
        check_tests(((reward.suite_of(one.prompt, one.row), one.row) for one in examples), config.sandbox)
    except (Refusal, SandboxAway) as fault:
        raise Refusal(f"models.{spec.name} cannot score {source}: {fault}") from None


def check_harbor(config: Config, examples: Iterable[Example]) -> None:
    """Refuse rows that name no task, and tasks that do not tell their solution from an idle agent."""
    if not config.rollout.harbor:
        return
    names = [example.row.get(COLUMN) for example in examples]
    if not all(isinstance(name, str) and name for name in names):
        raise Refusal(
            f"With rollout.harbor, each row names its task's folder in the column `{COLUMN}`, and a row has none. "
            "Leave runtime.data_path out to take all of the tasks."
        )
    folders = [Path(config.rollout.harbor, str(name)) for name in dict.fromkeys(names)]
    count = min(config.rollout.harbor_checks or len(folders), len(folders))
    log.info("Trying %d of %d Harbor tasks with their solutions (rollout.harbor_checks).", count, len(folders))
    check_tasks([folders[index * len(folders) // count] for index in range(count)], config.sandbox)
