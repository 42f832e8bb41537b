"""Which prompts each episode takes, and what the journal already has of its experience."""

from flows.runtime.experience import Experience
from flows.runtime.inputs import Prepared
from flows.runtime.steps.outages import reopen_failures
from flows.store.checkpoints import Manifest
from flows.store.journal import Round
from stages.batch import Batch
from stages.data.stream import PromptStream


class Rollouts:
    def __init__(self, prepared: Prepared, restored: Manifest | None, finished_episodes: int) -> None:
        config, self._prepared = prepared.config, prepared
        self._stream = prepared.data and PromptStream(prepared.data, config.runtime.seed, config.data.shuffle)
        self._group_size = config.workflow.samples_per_prompt
        self._prompts = config.runtime.sample_per_episode // self._group_size
        self._offset = 0  # of the stream from where whole episodes alone would have taken it
        if restored and restored.position is not None:
            self._offset = restored.position - self.position_after(restored.episode)
        # Where the run stopped. Episode 0 is the baseline, which counts once an episode has followed it.
        self._unfinished = {Round("train", finished_episodes + 1), Round("eval", finished_episodes + 1)}
        if not finished_episodes:
            self._unfinished.add(Round("eval", 0))

    def position_after(self, episode: int) -> int:
        return self._offset + episode * self._prompts

    def for_training(self, episode: int) -> Experience:
        positions = range(self.position_after(episode - 1), self.position_after(episode))
        prompts = self._stream.batch(positions, self._group_size) if self._stream else Batch({})
        return self._recall(Round("train", episode), prompts)

    def for_evaluation(self, episode: int) -> Experience:
        held_out = self._prepared.held_out
        assert held_out, "there is no held-out data"
        return self._recall(Round("eval", episode), held_out.batch(range(len(held_out)), self._group_size))

    def _recall(self, key: Round, prompts: Batch) -> Experience:
        """A missing reward that nothing was trained on yet is asked for again: its cause may have been fixed since."""
        plan, journal = self._prepared.plan, self._prepared.directory.journal
        experience = Experience(key, plan.graphs[key.phase], prompts)
        experience.recall(journal)
        if key not in self._unfinished:
            return experience
        self._unfinished.remove(key)
        stages = [node.stage for node in experience.graph.values()]
        if any(stage.trains and experience.records(stage.name) for stage in stages):
            return experience
        rewards = [stage for stage in stages if stage.model and plan.models[stage.model].spec.is_callable]
        return self._recall(key, prompts) if reopen_failures(experience, journal, rewards) else experience
