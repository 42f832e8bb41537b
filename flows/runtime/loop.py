"""`Loop` is the only training loop.

A new run, a resumed one and one that has just lost a worker all enter `train` from the top. A stage that the journal
has is not computed again, and an update that the weights hold is skipped.
"""

from functools import partial

from conf.errors import Refusal
from flows.cluster.calls import WorkerGroups
from flows.report.observer import Observer
from flows.runtime.checkpointing import Checkpointer, confirmed_by_ranks
from flows.runtime.evaluation import Evaluator
from flows.runtime.inputs import ResolvedRun
from flows.runtime.monitor import Monitor
from flows.runtime.results import Results
from flows.runtime.rollouts import Rollouts
from flows.runtime.rounds.rollouts import RolloutsInRounds
from flows.runtime.schedule_run import InForce, ScheduleRun, Schedules
from flows.runtime.scheduler import Submit
from flows.runtime.steps.context import Resources, WorkerState


class Loop:
    def __init__(self, resolved: ResolvedRun, workers: WorkerGroups, submit: Submit, observer: Observer) -> None:
        config, plan, directory = resolved.config, resolved.plan, resolved.directory
        restored = directory.checkpoints.newest_whole(partial(confirmed_by_ranks, resolved, workers))
        self.episode = restored.episode + 1 if restored else 1  # the furthest that it has begun
        self.last_episode = resolved.last_episode
        _require_the_fork_point(resolved, self.episode - 1)
        directory.drop_what_cannot_be_replayed(self.episode - 1)
        state = WorkerState(plan, restored.states if restored else {})
        code, seed_names = resolved.code.references, resolved.metadata.pinned.first_paths or {}
        self.resources = Resources(config, plan, directory, code, workers, state, resolved.turns, seed_names)
        in_force = InForce(config, plan, resolved.metadata.changes, directory.path)
        self.schedules = Schedules(self.resources, in_force, submit, observer)
        self.results = Results(self.schedules)
        rollouts = RolloutsInRounds if plan.rounds else Rollouts
        self.rollouts = rollouts(resolved, self.schedules, restored, len(self.results.history))
        self.evaluator = Evaluator(resolved, self.schedules, self.rollouts, self.results, self.episode - 1)
        self.monitor = Monitor(resolved, self.results, observer)
        self.checkpointer = Checkpointer(self.schedules)

    def train(self) -> None:
        self.monitor.examine()
        self.resources.workers.wait_until_ready()
        self.schedules.perform("start", self.episode - 1)  # load, restore the last checkpoint, sync
        self.rollouts.restore()
        self.evaluator.evaluate_baseline_if_due()
        self.results.start_clock()
        for episode in self._episodes():
            self.episode = max(self.episode, episode)
            trained = self.schedules.open("train", episode)
            trained.in_task(self._rollout_learn_sync)
            evaluated = self.evaluator.evaluate_if_due(episode)
            metrics = self.results.record_episode(trained, evaluated)
            self.monitor.examine()
            self.checkpointer.save_if_due(episode, metrics, self.rollouts.stream_after, self.monitor.suspect_from)
        self.checkpointer.wait()
        self.results.finish(self.last_episode)

    def _rollout_learn_sync(self, episode: ScheduleRun) -> None:
        parts = self.resources.plan.parts
        self.rollouts.collect(episode)  # generate and score, unless that was done ahead
        episode.perform(parts.learn, beside=self.rollouts.ahead_of(episode))  # estimate advantages and update
        episode.perform(parts.sync)  # publish the new weights
        self.rollouts.conclude(episode)

    def _episodes(self) -> range:
        """Return the episodes from the first that some trainer lacks. After a lost trainer, the replay starts there."""
        first = min([self.episode, *(episode + 1 for episode in self.resources.state.applied.values())])
        return range(first, self.last_episode + 1)


def _require_the_fork_point(resolved: ResolvedRun, restored: int) -> None:
    """Refuse to replay a fork from before it began, which was its parent's work, with its parent's data."""
    runtime = resolved.config.runtime
    if restored < (runtime.fork_episode or 0):
        raise Refusal(
            f"This fork has no whole checkpoint of episode {runtime.fork_episode}, where it began, or of a later one. "
            f"Fork '{runtime.fork_from}' again, into a new folder."
        )
