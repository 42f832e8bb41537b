"""Which prompts each episode takes, and what the journal already has of its experience."""

from flows.plan.types import Graph
from flows.process.errors import RunFailed
from flows.runtime.experience import Experience
from flows.runtime.in_force import InForce
from flows.runtime.inputs import Prepared
from flows.runtime.steps.outages import reopen_failures
from flows.store.checkpoints import Manifest
from flows.store.journal import Round
from stages.batch import Batch
from stages.data.stream import PromptStream


class Rollouts:
    def __init__(
        self, prepared: Prepared, in_force: InForce, restored: Manifest | None, finished_episodes: int
    ) -> None:
        config, self._prepared, self._in_force = prepared.config, prepared, in_force
        self._stream = prepared.data and PromptStream(prepared.data, config.runtime.seed, config.data.shuffle)
        self._group_size = config.workflow.samples_per_prompt
        self._prompts = config.runtime.sample_per_episode // self._group_size
        self._offset = 0  # of the stream from where whole episodes alone would have taken it
        if restored and restored.position is not None:
            self._offset = restored.position - self.position_after(restored.episode)
        # Where the run stopped. Episode 0 is the baseline, which counts once an episode has followed it.
        self._unfinished = {Round(phase, finished_episodes + 1) for phase in ("train", *prepared.held_out)}
        if not finished_episodes:
            self._unfinished |= {Round(phase, 0) for phase in prepared.held_out}

    def position_after(self, episode: int) -> int:
        return self._offset + episode * self._prompts

    def for_training(self, episode: int) -> Experience:
        positions = range(self.position_after(episode - 1), self.position_after(episode))
        prompts = self._stream.batch(positions, self._group_size) if self._stream else Batch({})
        experience = self._recall(Round("train", episode), self._in_force.graph(episode), prompts)
        for stage in sorted(self._in_force.beyond_repeating(episode)):
            if experience.missing(stage).any():
                raise RunFailed(
                    f"The journal has lost stage '{stage}' of episode {episode}, and a later change replaced that "
                    "stage, so it cannot be computed again. Go on from a checkpoint with `python -m flows.fork`."
                )
        return experience

    def for_evaluation(self, phase: str, episode: int) -> Experience:
        held_out = self._prepared.held_out[phase]
        prompts = held_out.batch(range(len(held_out)), self._group_size)
        return self._recall(Round(phase, episode), self._prepared.plan.graphs["eval"], prompts)

    def _recall(self, key: Round, graph: Graph, prompts: Batch) -> Experience:
        """A missing reward that nothing was trained on yet is asked for again: its cause may have been fixed since."""
        plan, journal = self._prepared.plan, self._prepared.directory.journal
        experience = Experience(key, graph, prompts)
        experience.recall(journal)
        if key not in self._unfinished:
            return experience
        self._unfinished.remove(key)
        stages = [node.stage for node in experience.graph.values()]
        if any(stage.trains and experience.records(stage.name) for stage in stages):
            return experience
        rewards = [stage for stage in stages if stage.model and plan.models[stage.model].spec.is_callable]
        return self._recall(key, graph, prompts) if reopen_failures(experience, journal, rewards) else experience
