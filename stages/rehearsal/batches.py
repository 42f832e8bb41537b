"""The largest work that a run's settings allow a rank."""

import math
from dataclasses import dataclass

import numpy as np

from conf.schema import Config
from stages.backends.forward.frozen import FrozenModel
from stages.backends.forward.torch_engine import TorchEngine
from stages.batch import Batch, Ragged
from stages.engines.inputs import inputs_of
from stages.model_files.metadata import positions


@dataclass(frozen=True)
class Rows:
    """Rows of one length. Each `group` in turn share a prompt."""

    count: int
    prompt: int
    response: int
    group: int

    def batch(self, copies: int = 1) -> Batch:
        """No two copies share a prompt."""
        rows = np.arange(self.count * copies)
        groups = rows // self.count * self.count + rows % self.count // self.group
        prompts = Ragged(np.repeat(groups, self.prompt).astype(np.int32), np.full(len(rows), self.prompt))
        responses = Ragged(np.zeros(len(rows) * self.response, np.int32), np.full(len(rows), self.response))
        return Batch({"sample_id": rows, "group_id": groups, "prompt_ids": prompts, "response_ids": responses})


def longest_rows(engine: TorchEngine, count: int) -> Rows:
    config = engine.config
    longest = int(min(config.longest_sample, positions(engine.network.model.config.to_dict())))
    response = min(config.longest_response, longest - 1)
    return Rows(count, longest - response, response, _group_size(config))


def most_rows(engine: TorchEngine, trains: bool) -> int:
    """That a replica is handed at once, and that one call of its model takes."""
    config, runtime = engine.config, engine.config.runtime
    replicas = engine.rank_context.world_size // engine.spec.replica_size
    sides, group = 2 if config.workflow.data == "pairs" else 1, config.workflow.samples_per_prompt
    if trains:
        samples = min(runtime.train_global_batch_size or runtime.sample_per_episode, runtime.sample_per_episode)
        return max(sides, min(runtime.train_micro_batch_size, sides * math.ceil(samples / replicas)))
    groups = min(math.ceil(runtime.sample_per_episode / group / replicas), max(runtime.chunk_size // group // sides, 1))
    return min(engine.batch_size, sides * groups * group)


def fullest_micro_batch(engine: FrozenModel, trains: bool) -> Rows:
    """Rows at their longest, with the responses cut where one more row fills the micro-batch to its limit."""
    most, unit = most_rows(engine, trains), 2 if trains and engine.config.workflow.data == "pairs" else 1
    best = longest_rows(engine, unit)
    for count in range(2 * unit, most + 1, unit):
        rows = longest_rows(engine, count)
        tokens, limit = tokens_in(rows, engine)
        if tokens <= limit:
            best = rows
            continue
        cut = Rows(count, rows.prompt, rows.response - math.ceil((tokens - limit) / count), rows.group)
        return cut if cut.response > 0 and tokens_in(cut, engine) > tokens_in(best, engine) else best
    return best


def tokens_in(rows: Rows, engine: FrozenModel) -> tuple[int, int]:
    """As one micro-batch, and the most that one may have."""
    splitter = engine.splitter(inputs_of(rows.batch()), rows.count)
    return splitter.tokens(list(range(rows.count))), splitter.max_tokens


def _group_size(config: Config) -> int:
    if config.workflow.data == "pairs":
        return 2
    return 1 if config.rollout.gives_rewards else config.workflow.samples_per_prompt
