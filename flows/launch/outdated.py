"""This module finds the episode in which a run stopped, and the journalled records that a change outdates."""

import logging
import os
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from conf.errors import Refusal
from conf.keys import with_settings
from conf.schema import Config
from conf.schema.setting import values_of
from conf.steering import SHARE, scores_rollouts, topic_of
from conf.tasks import held_out_paths
from flows.launch.run_data import setting_of
from flows.plan.compiler.compile import stage_graphs
from flows.plan.compiler.graph import with_producers
from flows.plan.compiler.rounds import KEEP
from flows.plan.compiler.spare_passes import OLD
from flows.plan.types import Graph, Plan
from flows.runtime.schedule_run import replaced_stages
from flows.store.code import code_references, earlier_code_reference
from flows.store.continuity import StoredRun
from flows.store.journal import DRAWN, Round
from flows.store.metadata import config_at
from flows.store.rollouts import PHASE, STAGE

log = logging.getLogger("rota")


class OpenEpisode:
    """The `OpenEpisode` is the first that no weights were updated on. What came before it stays as it was."""

    def __init__(self, stored: StoredRun, config: Config, plan: Plan) -> None:
        self._stored, self._config, self._plan = stored, config, plan
        updates = {("train", name) for name, node in plan.graphs["train"].items() if node.stage.trains}
        updated = [episode for episode, files in stored.unfinished.items() if updates & set(files.values())]
        self.number = max([stored.finished, *updated]) + 1

    @cached_property
    def first_unsampled(self) -> int:
        """Return the first episode whose responses are not all stored."""
        if not self._plan.rounds:
            return self.number + 1 if self._is_sampled() else self.number
        fork = self._stored.fork
        checkpoints = [fork.checkpoint] if fork else self._stored.directory.checkpoints.manifests()
        sampled = [checkpoint.sampled_through or 0 for checkpoint in checkpoints]
        sampled += [episode for episode, files in self._stored.unfinished.items() if (PHASE, STAGE) in files.values()]
        return max([self.number - 1, *sampled]) + 1

    def rescores(self, keys: set[str]) -> bool:
        """Return whether changing `keys` outdates the scores of the groups that rounds have finished."""
        keys = {key for key in keys if topic_of(key) not in ("evaluation", "sampling", "optimizer")}
        if not (self._plan.rounds and keys):
            return False
        now = self._plan.graphs["train"]
        stages = [now[name].stage for name in self._plan.rounds.stages]
        # A filter has already kept these groups, and is not asked again.
        is_read = any(stage.may_read(keys) and set(stage.writes.values()) != {KEEP} for stage in stages)
        return is_read or bool(
            replaced_stages(_without_old_logprobs(self._before["train"]), _without_old_logprobs(now), keys)
        )

    def _is_sampled(self) -> bool:
        samplers = _samplers(self._plan.graphs["train"])
        if self.number not in self._stored.unfinished or not samplers:
            return False
        journal, key = self._stored.directory.journal, Round("train", self.number)
        records = [journal.read(key, name, remove_damaged=False) for name in samplers]
        samples = self._config.runtime.sample_per_episode
        return all(sum(len(record.rows) for record in stage) >= samples for stage in records)

    def require_the_same_updates(self) -> None:
        graphs = (self._before["train"], self._plan.graphs["train"])
        before, now = ({name for name, node in graph.items() if node.stage.trains} for graph in graphs)
        if differing := sorted(before ^ now):
            raise Refusal(f"These settings would switch the update '{differing[0]}' on or off. Start a new run.")

    def evaluates_otherwise(self) -> bool:
        """Return whether the journalled evaluations are of other stages or sets than new ones will be."""
        if self._stored.config == self._config:
            return False
        added = set(held_out_paths(self._config)) - set(held_out_paths(self._stored.config))
        return bool(added) or self._before["eval"] != self._plan.graphs["eval"]

    def outdated_records(self, in_training: set[str], in_evaluation: set[str], other_rows: set[str]) -> Iterator[Path]:
        """Yield the records that these changed keys outdate. An unrecorded evaluation takes the newest settings."""
        if not (self._stored.unfinished and (in_training or in_evaluation or other_rows)):
            return
        in_training = {key for key in in_training if topic_of(key) != "evaluation"}
        outdated = {
            phase: self._outdated(phase, keys) for phase, keys in (("train", in_training), ("eval", in_evaluation))
        }
        in_rounds = self._outdated("train", {key for key in in_evaluation if topic_of(key) != "evaluation"})
        for episode, files in self._stored.unfinished.items():
            for file, (phase, stage) in files.items():
                if phase == "train":
                    is_outdated = episode >= self.number and stage in outdated["train"]
                elif phase.startswith(PHASE):
                    is_outdated = episode >= self.first_unsampled and stage in in_rounds
                else:
                    is_outdated = stage in outdated["eval"] or setting_of(phase) in other_rows
                if is_outdated:
                    yield file

    def earlier_code(self, keys: set[str]) -> dict[str, str]:
        """Return where to keep the code of each update that `keys` change. Other stages replay from the journal."""
        updates = [name for name, node in self._plan.graphs["train"].items() if node.stage.trains]
        in_updates = {"algorithm.loss", *(f"workflow.stages.{name}.op" for name in updates)}
        references, kept = code_references(self._stored.config), {}
        for key in sorted(keys & in_updates & set(references)):
            if copied := earlier_code_reference(self._stored.directory, references[key], self.number):
                kept[key] = copied
            else:
                log.warning(
                    "Updates since the last checkpoint are repeated with %s as it is now. Only code that is named as "
                    "file.py:name is kept as it was.",
                    references[key],
                )
        return kept

    @cached_property
    def _before(self) -> dict[str, Graph]:
        in_force = config_at(self._stored.config, self._stored.metadata.changes, self.number)
        return stage_graphs(_with_code_of(self._config, in_force), self._plan.hardware)

    def _outdated(self, phase: str, keys: set[str]) -> set[str]:
        before, topics = self._before[phase], {topic_of(key) for key in keys}
        if phase == "train" and any(SHARE.fullmatch(key) for key in keys):  # the episode gets other prompts
            return {DRAWN, *before}
        outdated = replaced_stages(before, self._plan.graphs[phase], keys) if keys else set()
        if topics & {"sampling", "evaluation"} or any(map(scores_rollouts, keys)):
            outdated |= _samplers(before)
        if topics & {"algorithm", "sampling", "evaluation"}:
            # These may read any setting. A stage that the samples were made from stays.
            readers = {name for name, node in before.items() if not node.stage.model or node.stage.may_read(keys)}
            outdated |= readers - with_producers(before, _samplers(before))
        for name, node in before.items():
            if outdated.intersection(node.producers):
                outdated.add(name)
        return outdated


def _with_code_of(newest: Config, stored: Config) -> Config:
    """Return `stored` with the newest paths of its stages, since their files may have moved."""
    before, ops = values_of(stored), {key: op for key, op in values_of(newest).items() if key.endswith(".op")}
    moved = [key for key in ops.keys() & before.keys() if os.path.basename(ops[key]) == os.path.basename(before[key])]
    return with_settings(stored, {key: ops[key] for key in moved})


def _without_old_logprobs(graph: Graph) -> Graph:
    """Return `graph` as it is wherever the old log-probabilities are computed, which is never in a round."""
    kept = {}
    for name, node in graph.items():
        if OLD not in node.stage.writes.values():
            reads = {own: column for own, column in node.stage.reads.items() if column != OLD}
            kept[name] = replace(node, stage=replace(node.stage, reads=reads, recomputes_logprobs=False))
    return kept


def _samplers(graph: Graph) -> set[str]:
    return {name for name, node in graph.items() if node.stage.needs == "sampling"}
