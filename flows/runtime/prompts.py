"""`Prompts` gives each episode its prompts, and keeps the state of the draws that depend on earlier episodes."""

from dataclasses import replace

import numpy as np

from flows.runtime.inputs import ResolvedRun
from flows.runtime.schedule_run import InForce, ScheduleRun
from flows.runtime.steps.context import state_key
from flows.store.journal import DRAWN, Round
from flows.store.rollouts import Pending
from stages.batch import Batch
from stages.data.dataset import Dataset
from stages.data.streams import DATA_ROW, Draws, PromptStream
from stages.ops.call import Outcome

DRAWS_STATE = state_key("train", DRAWN)  # among the stages' states, which checkpoints and waiting rollouts hold


class Prompts:
    """`Prompts` serves a run whose rows follow from the seed alone, and so need no state."""

    def __init__(self, resolved: ResolvedRun, in_force: InForce) -> None:
        self._resolved, self._in_force = resolved, in_force
        self._group_size = resolved.config.workflow.samples_per_prompt

    def stream(self, episode: int, before: Pending) -> PromptStream | Draws:
        """Return the source of the episode's prompts. `before` is what the episode before it has left."""
        resolved, config = self._resolved, self._resolved.config
        assert isinstance(resolved.data, Dataset)
        return PromptStream(
            resolved.data, config.runtime.seed, config.data.shuffle, dict(resolved.metadata.substitutes)
        )

    def draw(self, episode: ScheduleRun, positions: range) -> Batch:
        """Return the prompts of an episode that is sampled whole."""
        return self.stream(episode.episode, Pending(positions.start, 0, 0)).batch(positions, self._group_size)

    def conclude(self, episode: ScheduleRun) -> None:
        """Take note of how the prompts that `draw` gave have scored."""

    def after_rounds(self, stream: PromptStream | Draws, pending: Pending) -> tuple[Pending, dict[str, float]]:
        """Return `pending` with the state of the `stream` that its rounds drew from, and that stream's metrics."""
        return pending, {}


class DrawnPrompts(Prompts):
    """`DrawnPrompts` serves tasks and curricula. It journals each draw, since samples fit only their own prompts."""

    def stream(self, episode: int, before: Pending) -> Draws:
        assert self._resolved.data
        config, state = self._in_force.config(episode), before.states.get(DRAWS_STATE)
        draws = Draws(self._resolved.data, config, episode, state, before.position)
        if not before.groups:
            draws.draw_the_waiting_again()
        return draws

    def draw(self, episode: ScheduleRun, positions: range) -> Batch:
        number, journal = episode.episode, self._resolved.directory.journal
        key = Round("train", number)
        if record := next(iter(journal.read(key, DRAWN)), None):
            self._draws = self.stream(number, Pending(positions.stop, 0, 0, states={DRAWS_STATE: record.outcome.state}))
            return self._draws.prompts(record.outcome.batch["rows"], self._group_size)
        states = episode.resources.stage_states if number > 1 else {}
        self._draws = self.stream(number, Pending(positions.start, 0, 0, states=states))
        rows = self._draws.take(len(positions))
        if number > 1:  # the first draw follows from the settings, and a run that has only that has done no work
            journal.discard(key)
            journal.write(key, DRAWN, np.arange(len(rows)), Outcome(Batch({"rows": rows}), state=self._draws.state()))
        return self._draws.prompts(rows, self._group_size)

    def conclude(self, episode: ScheduleRun) -> None:
        self._draws.observe(episode.experience.columns("score"))
        episode.resources.stage_states[DRAWS_STATE] = self._draws.state()
        episode.metrics |= self._draws.metrics()

    def after_rounds(self, stream: PromptStream | Draws, pending: Pending) -> tuple[Pending, dict[str, float]]:
        assert isinstance(stream, Draws)
        batches = [batch for batch in (pending.begun, pending.ready) if len(batch)]
        stream.waiting = [int(batch[DATA_ROW][rows[0]]) for batch in batches for rows in batch.groups()]
        return replace(pending, states=pending.states | {DRAWS_STATE: stream.state()}), stream.metrics()


def prompts_of(resolved: ResolvedRun, in_force: InForce) -> Prompts:
    is_drawn = resolved.config.tasks or resolved.config.has_curriculum
    return DrawnPrompts(resolved, in_force) if is_drawn else Prompts(resolved, in_force)
