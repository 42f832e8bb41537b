"""When the held-out data is evaluated."""

from flows.runtime.inputs import Prepared
from flows.runtime.results import Results
from flows.runtime.rollouts import Rollouts
from flows.runtime.schedule_run import ScheduleRun, Schedules


class Evaluator:
    def __init__(self, prepared: Prepared, schedules: Schedules, rollouts: Rollouts, results: Results) -> None:
        self._prepared, self._schedules, self._rollouts, self._results = prepared, schedules, rollouts, results
        self._runtime, self._state = prepared.config.runtime, schedules.resources.state

    def evaluate_baseline_if_due(self) -> None:
        applied = self._state.applied
        if not self._prepared.held_out or not applied or any(applied.values()):
            return
        is_recorded = "baseline" in self._prepared.directory.metadata()
        is_final = is_recorded and self._results.history  # until an episode has ended, missing rewards may be filled in
        if self._runtime.eval_at_start and not is_final:
            self._results.record_baseline(self._evaluate(0))
        elif is_recorded:
            self._replay(0)

    def evaluate_if_due(self, episode: int) -> ScheduleRun | None:
        """None also where the episode's figures are recorded already."""
        if not self._prepared.held_out:
            return None
        if recorded := self._results.history.get(episode):
            if any(name.startswith("eval_") for name in recorded):
                self._replay(episode)
            return None
        is_due = episode == self._prepared.last_episode or episode % self._runtime.eval_episode_interval == 0
        return self._evaluate(episode) if is_due else None

    def _evaluate(self, episode: int) -> ScheduleRun:
        return self._schedules.perform("eval", episode, self._rollouts.for_evaluation(episode))

    def _replay(self, episode: int) -> None:
        """Brings back the `state` that the stages in the driver had after that evaluation."""
        in_driver = [name for name, node in self._prepared.plan.graphs["eval"].items() if node.stage.model is None]
        if not in_driver:
            return
        experience = self._rollouts.for_evaluation(episode)
        if any(experience.missing(name).any() for name in in_driver):
            self._schedules.perform("eval", episode, experience)
        else:
            self._state.stage_states |= {f"eval.{name}": experience.state_after(name) for name in in_driver}
