"""A `Workload` says how a run's samples are cut into chunks and micro-batches for one model.

The engines cut by it, the planner estimates memory and time by it, and the rehearsal builds its batches from it.
"""

import math
from dataclasses import dataclass, replace

from conf.schema import Config
from stages.engines.kinds import ModelSpec


@dataclass(frozen=True)
class MicroBatch:
    """A `MicroBatch` stands for `rows` sequences of one length, of which each `sharing` in turn have one prompt."""

    rows: int
    prompt: int
    response: int
    sharing: int

    @property
    def tokens(self) -> int:
        return math.ceil(self.rows / self.sharing) * self.prompt + self.rows * self.response


@dataclass(frozen=True)
class Workload:
    samples: int  # of an episode. A pair is one sample of two rows
    mini_batch: int  # the samples of an optimizer step
    epochs: int
    sides: int  # the rows of a sample
    group_size: int  # the rows that belong to one prompt
    chunk_size: int
    training_rows: int  # the most in a micro-batch of an update
    inference_rows: int  # the most in any other forward pass, and the most that are decoded together
    pass_tokens: int  # the most in a micro-batch, over all the ranks of a replica
    longest_sample: int
    longest_response: int
    has_turns: bool
    has_partial_rollouts: bool
    has_own_prompts: bool  # an environment or an agent may give each rollout of a group another prompt
    only_evaluates: bool
    # `for_model` fills these in.
    replicas: int = 1
    generates: bool = False

    @classmethod
    def of(cls, config: Config) -> "Workload":
        runtime, sides = config.runtime, 2 if config.workflow.data == "pairs" else 1
        return cls(
            samples=runtime.sample_per_episode,
            mini_batch=min(runtime.train_global_batch_size or runtime.sample_per_episode, runtime.sample_per_episode),
            epochs=runtime.num_training_epoch,
            sides=sides,
            group_size=sides * config.workflow.samples_per_prompt,
            chunk_size=runtime.chunk_size,
            training_rows=runtime.train_micro_batch_size,
            inference_rows=runtime.generation_batch_size,
            pass_tokens=runtime.max_tokens_per_pass,
            longest_sample=config.longest_sample,
            longest_response=config.longest_response,
            has_turns=config.is_multi_turn,
            has_partial_rollouts=bool(config.sampling.tokens_per_round),
            has_own_prompts=config.rollouts_give_rewards,
            only_evaluates=bool(config.workflow.eval and not config.workflow.stages),
        )

    def for_model(self, spec: ModelSpec, ranks: int) -> "Workload":
        longest = self.longest_sample
        if spec.settings.judge.group:  # it reads all of a group's responses in one row
            longest += (self.group_size - 1) * (longest if self.has_own_prompts else self.longest_response)
        return replace(
            self,
            longest_sample=longest,
            inference_rows=spec.settings.generation_batch_size or self.inference_rows,
            pass_tokens=self.pass_tokens * spec.sp_size,
            replicas=max(ranks // spec.replica_size, 1),
            generates=spec.generates,
        )

    @property
    def steps_per_episode(self) -> int:
        return self.epochs * math.ceil(self.samples / self.mini_batch)

    @property
    def replica_rows(self) -> int:
        """Return the rows of an episode that the busiest replica infers on. Groups are dealt whole."""
        return math.ceil(self.sides * self.samples / self.group_size / self.replicas) * self.group_size

    @property
    def step_rows(self) -> int:
        """Return the rows of an optimizer step that the busiest replica trains on."""
        return self.sides * math.ceil(self.mini_batch / self.replicas)

    @property
    def chunk_rows(self) -> int:
        return groups_per_chunk(self.chunk_size, self.group_size) * self.group_size

    def most_rows(self, trains: bool) -> int:
        """Return the most rows that a replica has in one micro-batch, or decodes together."""
        if trains:  # a pair's rows share a micro-batch, whatever the limit
            return min(max(self.training_rows // self.sides, 1) * self.sides, self.step_rows)
        if self.generates and self.has_turns:  # turns come in no chunks
            return min(self.inference_rows, self.replica_rows)
        # In a round of partial rollouts, each response that ends may complete a group.
        at_once = self.replica_rows * (self.group_size if self.has_partial_rollouts and not self.generates else 1)
        return min(self.inference_rows, self.chunk_rows, at_once)

    def longest_rows(self, rows: int, packed: bool, positions: float) -> MicroBatch:
        """Return so many samples at their longest. Only `packed` rows compute their group's prompt once."""
        longest = int(min(self.longest_sample, positions))
        response = min(self.longest_response, longest - 1)
        sharing = self.group_size if packed and not self.has_own_prompts else 1
        return MicroBatch(rows, longest - response, response, sharing)

    def fullest(self, trains: bool, packed: bool, positions: float) -> MicroBatch:
        """Return the forward pass with the most tokens. It has the longest rows, cut so that they just fit."""
        most, unit = self.most_rows(trains), self.sides if trains else 1
        batch = self.longest_rows(unit, packed, positions)
        if self.generates:  # a sampler's largest pass is a prefill, in which a begun response is its own prompt
            goes_on = self.has_turns or self.has_partial_rollouts
            batch = replace(batch, response=0, prompt=batch.prompt + goes_on * batch.response)
            batch = replace(batch, sharing=1) if goes_on else batch
            if not packed:  # the model's own forward pass takes all its rows at once
                return replace(batch, rows=most)
        if batch.tokens >= self.pass_tokens:
            return batch
        while batch.rows + unit <= most and batch.tokens < self.pass_tokens:
            batch = replace(batch, rows=batch.rows + unit)
        excess = max(batch.tokens - self.pass_tokens, 0)
        shorter = max(batch.response - math.ceil(excess / batch.rows), min(batch.response, 1))
        batch = replace(batch, response=shorter)
        excess = max(batch.tokens - self.pass_tokens, 0)
        return replace(batch, prompt=max(batch.prompt - math.ceil(excess / math.ceil(batch.rows / batch.sharing)), 1))


def groups_per_chunk(chunk_size: int, group_size: int) -> int:
    return max(chunk_size // group_size, 1)


def decodes_in_graphs(spec: ModelSpec, has_experts: bool, switches_rope: bool) -> bool:
    """Return whether the built-in sampler's packed decoding step is a CUDA graph on a GPU.

    A graph cannot hold a choice that the host makes from the data, as experts and a switching RoPE do.
    """
    return spec.tp_size == 1 and not has_experts and not switches_rope
