"""Each built-in op has a user's stage of the same name here, which calls it and passes its declaration on."""

from stages import built_in, stage
from stages.ops.registry import built_in_ops

CALLED = set()


def _wrapper(name):
    op = built_in(name)

    @stage(like=op)
    def wrapper(batch, context, **args):
        CALLED.add(name)
        return op(batch, context, **args)

    return wrapper


globals().update({name: _wrapper(name) for name in built_in_ops()})


def parity(prompt, response, row):
    return len(response) % 2


def wrap(config, but=()):
    """Put the wrappers in place of the workflow's ops, and return the names of those that are on."""
    entries = [*config.workflow.stages.values(), *config.workflow.eval.values()]
    wrapped = [entry for entry in entries if entry.op in built_in_ops() and entry.op not in but]
    names = {entry.op for entry in wrapped if entry.when}
    for entry in wrapped:
        entry.op = f"{__name__}:{entry.op}"
    return names
