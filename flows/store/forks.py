"""Where a fork begins, and the copy of its parent's checkpoint and history into its own directory."""

import logging
import shutil
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

from conf.errors import Refusal
from flows.store import checksums, durable
from flows.store.checkpoints import Manifest
from flows.store.copies import as_lines
from flows.store.directory import RunDirectory
from flows.store.rollouts import rollout_files
from flows.store.row_scores import scores_file
from flows.store.samples import evaluated_phases, sample_file

log = logging.getLogger("rota")


@dataclass(frozen=True)
class ForkPoint:
    parent: RunDirectory
    checkpoint: Manifest
    with_best: bool = True  # whether the parent's best checkpoint is copied too
    with_pending: bool = True  # whether the samples that wait in the checkpoint are copied

    @classmethod
    def find(cls, run_dir: str, episode: int | str | None) -> "ForkPoint":
        parent = RunDirectory(run_dir)
        parent.require_marker()
        checkpoint, began = parent.checkpoints.find(episode), parent.settings()["runtime"]["fork_episode"] or 0
        if checkpoint.episode < began:
            raise Refusal(
                f"'{parent.path}' is a fork from episode {began}, and holds the checkpoint of episode "
                f"{checkpoint.episode} only as its best. Fork the run that it came from."
            )
        return cls(parent, checkpoint)

    def copy_to(self, fork: RunDirectory) -> None:
        """May be repeated after a crash. Files are copied, not linked, so that no damage reaches both runs."""
        episode = self.checkpoint.episode
        rows = self.parent.finished_rows()[:episode]
        fork.checkpoints.remove_all()
        fork.copies.drop_after(-1)
        durable.write_file(fork.metrics.path, as_lines(rows))
        steps = [step for step in self.parent.steps.salvage()[0] if step.get("episode", 0) <= episode]
        durable.write_file(fork.steps.path, as_lines([step for step in steps if step.get("schedule") != "export"]))
        phases = ["train", *evaluated_phases(self.parent.path)]
        for number, row in enumerate([None, *rows]):
            for phase, place in product(phases, (sample_file, scores_file)):
                if (file := place(self.parent.path, phase, number)).is_file():
                    durable.write_file(place(fork.path, phase, number), file.read_bytes())
            fork.copies.keep(number, row, sorted(phases))
        best = self.parent.checkpoints.best(through=episode) if self.with_best else None
        if best and best.episode < episode:
            self._copy_checkpoint(best, fork)
        checkpoint = replace(self.checkpoint, position=fork.metadata().first_position)
        self._copy_checkpoint(checkpoint if self.with_pending else _without_pending(checkpoint), fork)
        fork.record_metadata(baseline=self.parent.metadata().baseline, forking=False)

    def _copy_checkpoint(self, manifest: Manifest, fork: RunDirectory) -> None:
        source, temporary = self.parent.checkpoints.path(manifest.episode), fork.checkpoints.begin(manifest.episode)
        log.info("Copying %s (%.1f GB).", source, sum(size for size, _ in manifest.files.values()) / 1e9)
        try:
            _copy_files(manifest.files, source, temporary)
            found = checksums.digests(temporary, manifest.files)
            if damaged := [name for name, (_, digest) in manifest.files.items() if found[name] != digest]:
                raise Refusal(f"'{source / damaged[0]}' does not match its checksum. Fork from another checkpoint.")
            files = [(str(temporary / name), size, digest) for name, (size, digest) in manifest.files.items()]
            fork.checkpoints.commit(temporary, replace(manifest, best=None), files)
        finally:
            fork.checkpoints.abandon(temporary)


def _without_pending(checkpoint: Manifest) -> Manifest:
    pending = rollout_files(checkpoint)
    if pending:
        log.warning(
            "The samples that wait in the checkpoint do not suit the fork's settings, and are left out. "
            "It goes on with prompt %d of the stream, so a few prompts may come twice and as many not at all.",
            (checkpoint.position or 0) + 1,
        )
    files = {name: entry for name, entry in checkpoint.files.items() if name not in pending}
    return replace(checkpoint, files=files, sampled_through=None)


def _copy_files(names: Iterable[str], source: Path, target: Path) -> None:
    for name in names:
        durable.make_folder((target / name).parent)
        try:
            shutil.copyfile(source / name, target / name)
        except FileNotFoundError:
            raise Refusal(
                f"'{source / name}' is missing. If its run goes on, it may just have removed that checkpoint. "
                "Fork from another one."
            ) from None
        durable.sync(target / name)
