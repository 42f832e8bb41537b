"""The episode in which a run stopped, and which of its journalled records a change makes useless."""

import copy
import logging
import os
from functools import cached_property

from conf.errors import Refusal
from conf.schema import Config
from conf.steering import REWARDING_ROLLOUTS, topic_of
from flows.launch.run_data import held_out_paths, setting_of
from flows.plan.compiler.compile import stage_graphs
from flows.plan.compiler.graph import with_producers
from flows.plan.compiler.rounds import KEEP
from flows.plan.types import Graph, Plan
from flows.runtime.in_force import replaced_stages
from flows.store.changes import config_at, keep_earlier_code
from flows.store.code import code_references
from flows.store.continuity import Past
from flows.store.journal import Round
from flows.store.rollouts import PHASE, STAGE

log = logging.getLogger("rota")


class OpenEpisode:
    """The first episode that no weights were updated on. What came before it stays as it was."""

    def __init__(self, past: Past, config: Config, plan: Plan) -> None:
        self._past, self._config, self._plan, self._journal = past, config, plan, past.directory.journal
        updates = {("train", name) for name, node in plan.graphs["train"].items() if node.stage.trains}
        self._unfinished = [] if past.fork else [one for one in self._journal.episodes() if one > past.finished]
        updated = [one for one in self._unfinished if updates & set(self._journal.files(one).values())]
        self.number = max([past.finished, *updated]) + 1

    @cached_property
    def first_unsampled(self) -> int:
        """The first episode whose responses are not all stored."""
        if not self._plan.rounds:
            return self.number + 1 if self._is_sampled() else self.number
        checkpoints = [self._past.fork.checkpoint] if self._past.fork else self._past.directory.checkpoints.manifests()
        sampled = [checkpoint.sampled_through or 0 for checkpoint in checkpoints]
        sampled += [one for one in self._unfinished if (PHASE, STAGE) in self._journal.files(one).values()]
        return max([self.number - 1, *sampled]) + 1

    def rescores(self, keys: set[str]) -> bool:
        """Whether these changes outdate the scores of the groups that rounds have finished."""
        keys = {key for key in keys if topic_of(key) not in ("evaluation", "sampling", "optimizer")}
        if not (self._plan.rounds and keys):
            return False
        now = self._plan.graphs["train"]
        stages = [now[name].stage for name in self._plan.rounds.stages]
        # A filter has had its say on these groups.
        is_read = any(stage.may_read(keys) and set(stage.writes.values()) != {KEEP} for stage in stages)
        return is_read or bool(replaced_stages(self._before["train"], now, keys))

    def _is_sampled(self) -> bool:
        samplers = _samplers(self._plan.graphs["train"])
        if self.number not in self._unfinished or not samplers:
            return False
        records = [self._journal.read(Round("train", self.number), name) for name in samplers]
        samples = self._config.runtime.sample_per_episode
        return all(sum(len(record.rows) for record in stage) >= samples for stage in records)

    def require_the_same_updates(self) -> None:
        graphs = (self._before["train"], self._plan.graphs["train"])
        before, now = ({name for name, node in graph.items() if node.stage.trains} for graph in graphs)
        if differing := sorted(before ^ now):
            raise Refusal(f"These settings would switch the update '{differing[0]}' on or off. Start a new run.")

    def evaluates_otherwise(self) -> bool:
        """Whether the journalled evaluations are of other stages or sets than new ones will be."""
        if self._past.config == self._config:
            return False
        added = set(held_out_paths(self._config)) - set(held_out_paths(self._past.config))
        return bool(added) or self._before["eval"] != self._plan.graphs["eval"]

    def supersede_outdated(self, in_training: set[str], in_evaluation: set[str], other_rows: set[str]) -> None:
        """By the settings that change. An evaluation that is not yet recorded always takes the newest."""
        if not (in_training or in_evaluation or other_rows):
            return
        in_training = {key for key in in_training if topic_of(key) != "evaluation"}
        outdated = {
            phase: self._outdated(phase, keys) for phase, keys in (("train", in_training), ("eval", in_evaluation))
        }
        in_rounds = self._outdated("train", {key for key in in_evaluation if topic_of(key) != "evaluation"})
        baseline = [] if self._past.finished else [0]
        for episode in (*baseline, *self._unfinished):
            for file, (phase, stage) in self._journal.files(episode).items():
                if phase == "train":
                    is_outdated = episode >= self.number and stage in outdated["train"]
                elif phase.startswith(PHASE):
                    is_outdated = episode >= self.first_unsampled and stage in in_rounds
                else:
                    is_outdated = stage in outdated["eval"] or setting_of(phase) in other_rows
                if is_outdated:
                    self._past.directory.supersede(file)

    def keep_code_for_a_replay(self, keys: set[str]) -> dict[str, str]:
        """Of the updates whose code changes with `keys`. The other stages are replayed from the journal."""
        updates = [name for name, node in self._plan.graphs["train"].items() if node.stage.trains]
        in_updates = {"algorithm.loss", *(f"workflow.stages.{name}.op" for name in updates)}
        references, kept = code_references(self._past.config), {}
        for key in sorted(keys & in_updates & set(references)):
            if copied := keep_earlier_code(self._past.directory, references[key], self.number):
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
        in_force = config_at(self._past.config, self._past.changes, self.number)
        return stage_graphs(_with_code_of(self._config, in_force), self._plan.hardware)

    def _outdated(self, phase: str, keys: set[str]) -> set[str]:
        before, topics = self._before[phase], {topic_of(key) for key in keys}
        outdated = replaced_stages(before, self._plan.graphs[phase], keys) if keys else set()
        if topics & {"sampling", "evaluation"} or keys.intersection(REWARDING_ROLLOUTS):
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
    """A file of stages may have moved since."""
    stored = copy.deepcopy(stored)
    for old, new in ((stored.workflow.stages, newest.workflow.stages), (stored.workflow.eval, newest.workflow.eval)):
        for name in old.keys() & new.keys():
            if os.path.basename(old[name].op) == os.path.basename(new[name].op):
                old[name].op = new[name].op
    return stored


def _samplers(graph: Graph) -> set[str]:
    return {name for name, node in graph.items() if node.stage.needs == "sampling"}
