"""Has the trainers' ranks check a large checkpoint, each a share of its files."""

from pathlib import Path

from flows.cluster.calls import Waiter, WorkerGroups
from flows.process.errors import WorkerLost
from flows.runtime.inputs import ResolvedRun
from flows.store.checkpoints import Manifest
from stages.worker.worker import Worker

ON_RANKS_FROM_BYTES = 8 << 30  # the driver hashes less while the workers start


def confirmed_by_ranks(resolved: ResolvedRun, workers: WorkerGroups, folder: Path, manifest: Manifest) -> set[str]:
    """The files that match the manifest."""
    sizes = {name: size for name, (size, _) in manifest.files.items()}
    trainers = [placed for placed in resolved.plan.models.values() if placed.spec.trains]
    ranks = sorted({(placed.worker_group, rank) for placed in trainers for rank in range(placed.ranks)})
    if not ranks or sum(sizes.values()) < ON_RANKS_FROM_BYTES:
        return set()
    names = sorted(sizes, key=sizes.__getitem__)
    shares = {rank: names[number :: len(ranks)] for number, rank in enumerate(ranks)}
    try:
        workers.wait_until_ready()
        calls = [
            workers.submit(*rank, "write", Worker.hash_files, "", [folder / name for name in share])
            for rank, share in shares.items()
        ]
        timeout_s = resolved.config.runtime.start_timeout_s
        reports = Waiter(workers, f"checking {folder.name}", timeout_s, "runtime.start_timeout_s").all(calls)
    except WorkerLost:  # the loop meets the same loss, and recovers from it
        return set()
    return {
        name
        for share, report in zip(shares.values(), reports, strict=True)
        for name, found in zip(share, report.value, strict=True)
        if found == manifest.files[name][1]
    }
