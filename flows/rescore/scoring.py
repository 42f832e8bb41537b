"""`Rescoring` runs a run's reward stages on its stored samples, episode by episode. It only reads the run."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from conf.errors import Refusal, suggest
from conf.schema import Config
from flows.launch.checks import naming
from flows.launch.one_process import OneProcess, chosen_tasks
from flows.plan.compiler.rounds import part_of
from flows.plan.types import Graph
from flows.rescore.columns import StoredColumns, StoredSample, has_a_secret, stored_scores
from flows.rescore.comparison import Group
from flows.rescore.settings import check_images, check_rewards, check_settings, scoring_stages
from flows.runtime.experience import Experience
from flows.store.directory import RunDirectory
from flows.store.journal import Round
from flows.store.samples import evaluated_phases, read_samples, sample_episodes
from stages.batch import Batch, indices_by_key
from stages.engines.base import ModelSpec
from stages.ops.registry import find_op
from stages.ops.reward import score
from stages.rewards.checks import check_columns
from stages.rewards.functions import load_reward
from stages.stage import Binding

CUT_OFF = "report.samples_per_episode kept only some of their responses"
SECRET = "their text held a secret, which is not stored"


@dataclass(frozen=True)
class Selection:
    episodes: range | None = None
    held_out: bool = False
    task: str | None = None
    kept: Sequence[str] = ()  # the rewards whose stored scores stay


class Rescoring:
    def __init__(self, directory: RunDirectory, config: Config, selection: Selection, process: OneProcess) -> None:
        self._directory, self._config, self._selection, self._process = directory, config, selection, process
        self.left_out: Counter[str] = Counter()  # groups, by the reason
        self.errors: list[tuple[str, str]] = []  # for each failed sample, the reward and its error

    def groups(self) -> list[Group]:
        is_held_out = self._selection.held_out or not self._config.workflow.stages
        tasks, kept = chosen_tasks(self._config, self._selection.task), set(self._selection.kept)
        stages = {task: scoring_stages(config, "eval" if is_held_out else "train") for task, config in tasks.items()}
        models = {name: spec for _, specs in stages.values() for name, spec in specs.items()}
        if unknown := sorted(kept - models.keys()):
            raise Refusal(
                f"--keep names '{unknown[0]}', which scores none of the samples. {suggest(unknown[0], models)}"
            )
        check_settings(self._config, models.keys() - kept, tasks)
        check_rewards(self._config, [spec for name, spec in models.items() if name not in kept], self._directory)
        groups: list[Group] = []
        for phase in evaluated_phases(self._directory.path) if is_held_out else ["train"]:
            stored = dict(self._read(phase))
            # A function in TRL's style is given every task's columns.
            columns = {name: None for samples in stored.values() for one in samples for name in one.get("row", ())}
            for task, settings in tasks.items():
                config = replace(settings, data_columns=tuple(columns))
                config = self._process.with_own_folder(config, self._directory.images)
                own = {episode: self._usable(samples, task) for episode, samples in stored.items()}
                own = {episode: samples for episode, samples in own.items() if samples}
                groups += self._score(config, phase, own, *stages[task]) if own else []
        if not groups:
            reasons = [f"Groups were left out, since {reason}." for reason in self.left_out]
            kind = "held-out" if is_held_out else "training"
            where = " of these episodes" if self._selection.episodes is not None else ""
            raise Refusal("\n".join([f"'{self._directory.path}' has no {kind} samples{where} in samples/.", *reasons]))
        return groups

    def _read(self, phase: str) -> Iterator[tuple[int, list[StoredSample]]]:
        for episode in sample_episodes(self._directory.path, phase):
            if self._selection.episodes is None or episode in self._selection.episodes:
                yield episode, read_samples(self._directory.path, phase, episode)

    def _usable(self, samples: list[StoredSample], task: str) -> list[StoredSample]:
        """Return the task's samples in the groups that are stored as their rewards saw them."""
        samples = [sample for sample in samples if "score" in sample and (not task or sample.get("task") == task)]
        usable = []
        for rows in indices_by_key(sample["group_id"] for sample in samples):
            group = [samples[row] for row in rows]
            if len(group) < self._config.workflow.samples_per_prompt:
                self.left_out[CUT_OFF] += 1
            elif any(map(has_a_secret, group)):
                self.left_out[SECRET] += 1
            else:
                usable += group
        return usable

    def _score(
        self,
        config: Config,
        phase: str,
        stored: dict[int, list[StoredSample]],
        graph: Graph,
        specs: dict[str, ModelSpec],
    ) -> Iterator[Group]:
        kept = [node.stage for node in graph.values() if node.stage.model in self._selection.kept]
        asked = [node.stage for node in graph.values() if node.stage not in kept]
        wanted = {column for stage in asked for column in _columns_used(stage, specs, config)}
        columns = StoredColumns(config, phase, wanted)
        batches = {episode: columns.batch(samples) for episode, samples in stored.items()}
        rows = [row for batch in batches.values() for row in batch["row"]]
        for spec in (specs[stage.model] for stage in asked if stage.model):
            check_columns(spec.name, spec.settings, {"the run's data": rows})
            check_images(config, spec, [one for samples in stored.values() for one in samples], self._directory)
            self._process.load(config, spec)
        for episode, samples in stored.items():
            batch = batches[episode].with_columns(**{_written(one): self._kept(one, samples) for one in kept})
            experience = Experience(Round(phase, episode), _on_stored_columns(graph, asked, batch), batch)
            for stage in asked:
                self._process.run(config, experience, stage.name)
                self.errors += [(f"The reward '{stage.model}'", error) for error in self._process.errors.values()]
            before, after = stored_scores(samples, "score"), experience.everything()["score"]
            for members in batch.groups():
                yield Group(phase, episode, [samples[row] for row in members], before[members], after[members])

    def _kept(self, stage: Binding, samples: list[StoredSample]) -> object:
        """Return the stored scores of a reward, which may have been the only one, or a part of a sum."""
        parts = [name for name in samples[0] if name.startswith("score_")]
        if column := next((name for name in (_written(stage), f"score_{stage.model}") if name in parts), None):
            return stored_scores(samples, column)
        stages = self._directory.settings()["workflow"]
        if parts or all(one["model"] != stage.model for one in (*stages["stages"].values(), *stages["eval"].values())):
            raise Refusal(f"--keep names '{stage.model}', whose scores are not stored with these samples.")
        return stored_scores(samples, "score")


def _written(stage: Binding) -> str:
    return next(iter(stage.writes.values()))


def _columns_used(stage: Binding, specs: dict[str, ModelSpec], config: Config) -> Collection[str]:
    """Return the columns that a stage may look at. Refuse a reward that needs the environment."""
    if find_op(stage.op) is not score:
        return stage.reads.values()
    spec = specs[str(stage.model)]
    if not spec.is_callable:
        return ["open_reasoning"] if spec.kind == "judge" else []
    with naming(spec):
        used = load_reward(spec.settings).further_columns
    if "rollout_environment" in used and config.rollout.environment:
        raise Refusal(
            f"models.{spec.name} reads `environments`, which samples/ does not hold. "
            f"To keep its stored scores and change the rest: --keep {spec.name}"
        )
    return used


def _on_stored_columns(graph: Graph, stages: list[Binding], batch: Batch) -> Graph:
    """Return the graph of `stages`, with only the optional columns that exist. Refuse if another one does not."""
    known = {*batch.columns, *(column for stage in stages for column in stage.writes.values())}
    graph = part_of(graph, [stage.name for stage in stages])
    for stage in stages:
        if lacking := [
            column for own, column in stage.reads.items() if column not in known and own not in stage.optional
        ]:
            raise Refusal(f"Stage '{stage.name}' reads the column '{lacking[0]}', which samples/ does not hold.")
        reads = {own: column for own, column in stage.reads.items() if column in known}
        graph[stage.name] = replace(graph[stage.name], stage=replace(stage, reads=reads))
    return graph
