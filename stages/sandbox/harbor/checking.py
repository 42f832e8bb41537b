"""Before launch, this module makes sure that each task pays its own solution more than an agent that does nothing."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

from conf.errors import Refusal
from conf.schema.sandbox import SandboxConfig
from stages.sandbox.base import SandboxAway
from stages.sandbox.harbor.handover import NoVerdict
from stages.sandbox.harbor.tasks import HarborTask
from stages.sandbox.harbor.trial import HarborTrial

MOST_AT_ONCE, MOST_LISTED = 8, 20


def check_tasks(folders: list[Path], settings: SandboxConfig) -> None:
    """Refuse tasks that do not work in this sandbox, since every rollout on them would get the same reward."""
    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), MOST_AT_ONCE)) as threads:
        try:
            faults = dict(zip(folders, threads.map(partial(_why_it_fails, settings), folders), strict=True))
        finally:
            threads.shutdown(cancel_futures=True)
    faulty = [folder for folder, fault in faults.items() if fault]
    if faulty:
        names = ", ".join(folder.name for folder in faulty[:MOST_LISTED])
        raise Refusal(
            f"{len(faulty)} of {len(folders)} Harbor tasks do not work in this sandbox: {names}.\n"
            f"'{faulty[0]}': {faults[faulty[0]]}\n"
            "Leave them out. One that installs packages needs sandbox.backend=docker or podman, and one whose tests "
            "download anything needs sandbox.network=true."
        )


def _why_it_fails(settings: SandboxConfig, folder: Path) -> str:
    task = HarborTask.read(folder)
    has_a_solution = (folder / "solution" / "solve.sh").is_file()
    try:
        with closing(HarborTrial(task, settings)) as trial:
            idle = trial.verdict()
        if not has_a_solution:
            return f"An agent that does nothing gets {idle:g}." if idle >= 1 else ""
        with closing(HarborTrial(task, settings)) as trial:
            trial.solve()
            solved = trial.verdict()
    except (NoVerdict, Refusal) as fault:
        return str(fault)
    except SandboxAway as away:
        raise Refusal(str(away)) from None
    if solved > idle:
        return ""
    return f"Its solution gets {solved:g}, and an agent that does nothing {idle:g}. {trial.last_words}"
