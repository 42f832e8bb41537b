"""Built-in stages that first do one harm, once, in the worker that runs them."""

import os
import signal
import time
from pathlib import Path

import psutil

from stages import stage
from stages.ops import generate, reward, update


def _harm(context, harm, marker, episode=2, rank=0, from_sample=0, batch=None):
    due = (context.episode, context.phase, context.model.rank_context.rank) == (episode, "train", rank)
    if not due or Path(marker).exists() or batch["sample_id"][0] < from_sample:
        return
    Path(marker).write_text(str(os.getpid()))
    if harm == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    elif harm == "hang":
        time.sleep(3600)
    elif harm == "server":
        psutil.Process(context.model.server.pid).kill()
    else:
        raise ValueError("a fault that the test put in")


def _harmful(op):
    @stage(reads=op.reads, optional=op.optional, writes=op.writes, needs=op.needs, trains=op.trains)
    def harmful(batch, context, **harm):
        _harm(context, batch=batch, **harm)
        return op(batch, context)

    return harmful


generation = _harmful(generate.generate)
score = _harmful(reward.score)
policy_update = _harmful(update.ppo_policy_update)


@stage(reads=["response_ids"], needs="sampling")
def server_killer(batch, context, **harm):
    _harm(context, batch=batch, **harm)


def harming(stage_name, op, folder, harm, **options):
    """The overrides that put one of them into a workflow. The marker is `folder / stage_name`."""
    args = {"harm": harm, "marker": Path(folder) / stage_name, **options}
    prefix = f"workflow.stages.{stage_name}"
    return [f"{prefix}.op={__file__}:{op}", *(f"{prefix}.args.{name}={value}" for name, value in args.items())]


def spin_on_two(prompt, response, row):
    while row["number"] == 2:
        pass
    return 1.0
