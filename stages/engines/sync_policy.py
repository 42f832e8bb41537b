"""This module holds every rule about which weights a model must have, and when it gets new ones.

Version `v` is the weights with the updates of episodes 1 to `v`. Version 0 is the model as it was loaded.
"""

from dataclasses import dataclass


def version_before(episode: int) -> int:
    """Return the version that a trainer holds when `episode` begins."""
    return episode - 1


@dataclass(frozen=True)
class SyncPolicy:
    """A `SyncPolicy` says when one model is synced.

    With `frequency=2`, a generator samples episodes 1 to 5 with versions 0, 0, 2, 2 and 4.
    With `staleness=1`, it samples them with versions 0, 0, 1, 2 and 3.
    """

    frequency: int = 1
    trains: bool = False
    receives: bool = True  # it is synced from a trainer
    generates: bool = False
    in_server: bool = False
    staleness: int = 0  # the episodes that it works ahead of its trainer

    @property
    def lags(self) -> bool:
        """Return whether the model may hold an older version than its trainer."""
        return self.skips_syncs or self.staleness > 0

    @property
    def skips_syncs(self) -> bool:
        """Return whether the model may lag between episodes, at saves and evaluations. Staleness alone does not."""
        return self.receives and self.frequency > 1

    @property
    def is_checkpointed(self) -> bool:
        """Return whether a checkpoint needs its older weights. A server's cannot be read, so it gets the newest."""
        return self.skips_syncs and not self.in_server

    @property
    def is_synced_for_evaluation(self) -> bool:
        """Return whether a lagging generator borrows the trainer's weights, which an evaluation's score is about."""
        return self.skips_syncs and self.generates

    def is_due(self, phase: str, version: int) -> bool:
        """Return whether a sync step copies the trainer's `version`."""
        return phase == "eval" or version % self.frequency == 0

    def to_read(self, phase: str, episode: int, first_version: int = 0) -> range:
        """Return the versions that the model may compute with. They follow from `episode`, so a missed sync shows.

        `first_version` is what the run began with. In a fork that is not 0.
        """
        if not (self.trains or self.receives):
            return range(1)
        newest = max(version_before(episode) - self.staleness, first_version) if phase == "train" else episode
        if phase == "eval" and self.is_synced_for_evaluation:
            return range(newest, newest + 1)
        last_synced = newest - newest % self.frequency if self.skips_syncs else newest
        return range(last_synced, newest + 1)

    def to_update(self, episode: int) -> range:
        """Return the versions that an update may start from. An episode's second update follows its first."""
        return range(version_before(episode), episode + 1)
