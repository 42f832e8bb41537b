"""The `Evaluator` decides when the held-out sets are evaluated."""

from conf.errors import Refusal
from flows.process.errors import RunFailed
from flows.runtime.inputs import ResolvedRun
from flows.runtime.results import Results
from flows.runtime.rollouts import Rollouts
from flows.runtime.schedule_run import ScheduleRun, Schedules


class Evaluator:
    def __init__(
        self, resolved: ResolvedRun, schedules: Schedules, rollouts: Rollouts, results: Results, restored: int
    ) -> None:
        self._resolved, self._schedules, self._rollouts, self._results = resolved, schedules, rollouts, results
        self._runtime, self._state = resolved.config.runtime, schedules.resources.state
        # Before this episode, evaluations had other stages or rows. They are not replayed, and their state is void.
        self._since = resolved.metadata.evaluated_since
        if restored < self._since:
            states = self._state.stage_states
            self._state.stage_states = {key: state for key, state in states.items() if key.startswith("train.")}

    def evaluate_baseline_if_due(self) -> None:
        applied = self._state.applied
        if not self._resolved.evaluated or not applied or any(applied.values()):
            return
        is_recorded = self._resolved.directory.metadata().baseline is not None
        is_final = is_recorded and self._results.history  # until an episode has ended, missing rewards may be filled in
        if self._runtime.eval_at_start and not is_final:
            self._results.record_baseline(self._evaluate(0))
        elif is_recorded:
            self._replay(0)

    def evaluate_if_due(self, episode: int) -> list[ScheduleRun]:
        """Evaluate each set, unless the episode's metrics are recorded already."""
        if not self._resolved.evaluated:
            return []
        if recorded := self._results.history.get(episode):
            if any(name.startswith("eval_") for name in recorded):
                self._replay(episode)
            return []
        is_due = episode == self._resolved.last_episode or episode % self._runtime.eval_episode_interval == 0
        return self._evaluate(episode) if is_due else []

    def _evaluate(self, episode: int) -> list[ScheduleRun]:
        return [self._evaluate_set(phase, episode) for phase in self._resolved.evaluated]

    def _evaluate_set(self, phase: str, episode: int) -> ScheduleRun:
        schedule = self._schedules.perform("eval", episode, self._rollouts.for_evaluation(phase, episode))
        if benchmark := self._resolved.benchmarks.get(phase):
            answers = schedule.experience.everything().without(*benchmark.questions.requests.columns).loaded()
            try:
                schedule.metrics |= benchmark.metrics(answers)
            except Refusal as refusal:
                raise RunFailed(f"{schedule.heading} failed: {refusal}") from refusal
        return schedule

    def _replay(self, episode: int) -> None:
        """Bring back the `state` that the stages in the driver had after that evaluation."""
        in_driver = [name for name, node in self._resolved.plan.graphs["eval"].items() if node.stage.model is None]
        if not in_driver or episode < self._since:
            return
        for phase in self._resolved.held_out:
            experience = self._rollouts.for_evaluation(phase, episode)
            if any(experience.missing(name).any() for name in in_driver):
                self._schedules.perform("eval", episode, experience)
            else:
                self._state.stage_states |= {f"{phase}.{name}": experience.state_after(name) for name in in_driver}
