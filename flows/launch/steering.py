"""This module finds what a launch changes in a stored run's settings, data and code, and from which episode."""

import logging
import os
import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any

from conf.errors import Refusal
from conf.from_python import CODE_KEY
from conf.keys import as_of_the_run, is_url
from conf.schema import Config, ModelConfig
from conf.schema.setting import walk
from conf.schema.task import TaskConfig
from conf.schema.workflow import StageConfig
from conf.steering import NOTED, Topic, scores_rollouts, topic_of
from conf.tasks import held_out_paths
from flows.launch.outdated import OpenEpisode
from flows.launch.run_data import rating_sets, setting_of
from flows.plan.types import Plan
from flows.store.code import Shipment, code_references
from flows.store.continuity import NO_WEIGHTS, StoredRun, comparable_config, model_identities
from flows.store.metadata import Metadata, Pins, RunChange
from flows.store.upgrade import position_of

FILES_NAMED = 5
COUNTED_FROM = {"algorithm.overlong_buffer": "sampling.max_new_tokens"}  # so the two change in one episode
OF_THE_FORK = ("runtime.fork_from", "runtime.fork_episode")
log = logging.getLogger("rota")


class Differences:
    """`Differences` compares a launch's settings with the stored run's, and refuses what may not change."""

    def __init__(self, stored: StoredRun, config: Config, plan: Plan) -> None:
        self._stored, self._config, self._plan = stored, config, plan
        self.values = _compare(stored, config, plan)
        for key in OF_THE_FORK if stored.fork else ():
            self.values.pop(key, None)

    @property
    def steered(self) -> list[str]:
        """Return the keys that change what is computed. The user's own come first, since a message names the first."""
        return sorted((key for key in self.values if not NOTED.fullmatch(key)), key=self.is_linked)

    def is_linked(self, key: str) -> bool:
        return self._config.workflow.links.get(key) in self.values

    def refuse_what_may_not_change(self, allowed: bool) -> None:
        for key in self.steered:
            if topic_of(key) == "optimizer":
                self._require_a_trainer(key)
        topics = {key: self._topic(key) for key in self.steered}
        fixed = [key for key, topic in topics.items() if topic is None]
        for_a_fork = [key for key, topic in topics.items() if topic == "data" and not self._stored.fork]
        path = shlex.quote(str(self._stored.directory.path))
        if not self._stored.fork and (tasks := sorted(self._config.tasks.keys() ^ self._stored.config.tasks.keys())):
            raise Refusal(
                f"The task '{tasks[0]}' cannot join or leave the run in '{self._stored.directory.path}'. A share of 0 "
                f"pauses a task, and a fork may have other tasks: python -m flows.fork {path} NEW_DIR KEY=VALUE"
            )
        if fixed:
            keys = [*fixed, *for_a_fork]
            advice = "Go on without these changes, or start a new run in another runtime.output_dir."
        elif for_a_fork:
            keys, advice = for_a_fork, f"A fork may change these: python -m flows.fork {path} NEW_DIR KEY=VALUE"
        elif topics and not allowed:
            keys = [key for key in topics if not self.is_linked(key)]
            advice = (
                f"To go on with them: python -m flows.resume {path} KEY=VALUE, or add runtime.allow_changes=true.\n"
                "For a new run, choose another runtime.output_dir."
            )
        else:
            return
        problem = f"'{self._stored.directory.path}' holds a run whose stored work would mean something else with:"
        raise Refusal("\n".join([problem, *(self._line(key) for key in keys[:10]), advice]))

    def _topic(self, key: str) -> Topic | None:
        """Return the topic of `key`. For a model's own settings, it depends on what the model is for."""
        topic, name = topic_of(key), key.split(".")[1]
        if not key.startswith("models.") or topic == "optimizer":
            return topic
        placed, was_used = self._plan.models.get(name), name in self._stored.metadata.models
        if placed and (placed.spec.trains or placed.spec.source or placed.spec.generates):
            return None
        if not placed or not was_used or not placed.spec.gets_tokens:
            return "rewards"
        return "data" if topic else None  # a reference or a teacher

    def _require_a_trainer(self, key: str) -> None:
        name = key.split(".")[1]
        trainers = [other for other, placed in self._plan.models.items() if placed.spec.trains]
        if name not in trainers:
            meant = self._config.workflow.sync.get(name) or next(iter(trainers), None)
            advice = f" Set {key.replace(name, meant, 1)}." if meant else ""
            raise Refusal(f"{key} would do nothing: '{name}' is not trained in this workflow.{advice}")

    def _line(self, key: str) -> str:
        before, after = self.values[key]
        if self.has_other_weights(key):
            after = "other weights than the run began with"
        elif before == after:
            return f"  {key.removesuffix('.path')}: a model in place of a function or service, or the reverse"
        return f"  {key}: {before!r} -> {after!r}"

    def has_other_weights(self, key: str) -> bool:
        (before, after), name = self.values[key], key.split(".")[1]
        had_weights = self._stored.metadata.models.get(name) != NO_WEIGHTS
        return before == after and had_weights and bool(self._plan.models[name].slots)


class Steering:
    """`Steering` refuses at once what the settings rule out. `compare` looks at data and code once they are read."""

    def __init__(self, stored: StoredRun, config: Config, plan: Plan) -> None:
        self.stored, self._plan, self._config = stored, plan, comparable_config(config)
        self._allowed = bool(stored.fork) or config.runtime.allow_changes
        self._differences = differences = Differences(stored, self._config, plan)
        differences.refuse_what_may_not_change(self._allowed)
        self._steered = differences.steered
        self.notes = [f"{key} holds other weights" for key in self._steered if differences.has_other_weights(key)]
        self._edited: set[str] = set()  # the settings whose code was edited
        self.other_rows: set[str] = set()  # the settings whose data has changed
        self._open = OpenEpisode(stored, self._config, plan)
        if self._steered:
            self._open.require_the_same_updates()
            self._require_a_warm_up_ahead()

    @property
    def rescales(self) -> bool:
        """Return whether new evaluations cannot be compared with the stored ones."""
        evaluating = {node.stage.model for node in self._plan.graphs["eval"].values()}
        unrated = tuple(f"models.{name}." for name in self._plan.models if name not in evaluating)
        topics = {topic_of(key) for key in (*self._steered, *self._edited) if not key.startswith(unrated)}
        evaluating_ops = {f"workflow.stages.{name}.op" for name in self._plan.graphs["eval"]}
        has_other_limits = any(key.startswith("sandbox.") for key in self._steered)
        if self._edited & evaluating_ops or any(map(scores_rollouts, self._edited)) or has_other_limits:
            topics.add("rewards")
        best, ever = self._config.workflow.best, set(self.stored.metadata.data) - {"data_path"}
        benchmarks = {*self.stored.config.runtime.benchmarks, *self._config.runtime.benchmarks}
        before = rating_sets(best, set(map(setting_of, held_out_paths(self.stored.config))) or ever, benchmarks)
        now = rating_sets(best, set(map(setting_of, held_out_paths(self._config))), benchmarks)
        other_data = bool(before and now) and (before != now or bool(self.other_rows & now))
        return other_data or "data.train_on" in self._steered or bool(topics & {"rewards", "evaluation"})

    @property
    def keeps_pending(self) -> bool:
        """Return whether the samples that wait for a later episode suit the new settings. In a fork they may not."""
        resized = any(topic_of(key) == "data" for key in self._steered)
        return not (resized or "data_path" in self.other_rows)

    def pins(self) -> Pins:
        """Return what the run had pinned, without the commits of the models that are replaced."""
        return self.stored.metadata.without_models(self._steered).pinned

    def first_position(self) -> int:
        """Return the position of a fork's first prompt in the stream. Other data starts at its beginning."""
        if not self.stored.fork:
            return self.stored.metadata.first_position
        return 0 if "data_path" in self.other_rows else position_of(self.stored.fork.checkpoint, self.stored.config)

    def _substitutes(self) -> list[list[int]]:
        if "data_path" in self.other_rows:
            return []
        fork = self.stored.fork
        return fork.substitutes() if fork and not self.keeps_pending else self.stored.metadata.substitutes

    def compare(self, fingerprints: dict[str, str], shipment: Shipment) -> None:
        """Note the data sets and the files of code that differ from the stored ones."""
        changed = [key for key, old in self.stored.metadata.data.items() if fingerprints.get(key, old) != old]
        self.other_rows = set(changed)
        self.notes += [f"{self._owner}.{key} holds other rows" for key in changed]
        before, now = held_out_paths(self.stored.config), held_out_paths(self._config)
        self.notes += [f"held-out set {phase} added" for phase in now if phase not in before]
        self.notes += [f"held-out set {phase} removed" for phase in before if phase not in now]
        edited = shipment.edited()
        self.notes += [f"{file} was edited" for file in edited[:FILES_NAMED]]
        if len(edited) > FILES_NAMED:
            self.notes.append(f"{len(edited) - FILES_NAMED} more files were edited")
        for key, reference in code_references(self._config).items():
            if edited and shipment.files_of(reference).intersection(edited):
                self._edited.add(key)

    def require_the_same_rows(self) -> None:
        """Refuse other training rows, except in a fork, and other held-out rows, except in a steered training run."""
        for setting in sorted(self.other_rows):
            if not self.stored.fork and (setting == "data_path" or not self._allowed or not self._plan.trains):
                raise Refusal(self._why_not_other_rows(setting))

    def require_an_effect(self, last_episode: int) -> None:
        if self.stored.finished > last_episode and self._plan.trains:
            raise Refusal(
                f"runtime.num_episode is {last_episode}, but the run has finished {self.stored.finished} already."
            )
        if "data_path" in self.other_rows and self.stored.finished == last_episode:
            raise Refusal(
                f"The new rows of runtime.data_path would not be trained on: the fork begins after episode "
                f"{last_episode}, and ends with it. Raise runtime.num_episode, which counts its parent's episodes too, "
                "or set runtime.num_data_epochs."
            )
        still_evaluates = self.stored.finished < last_episode and self._plan.graphs["eval"]
        for key in self._steered:
            is_evaluated = still_evaluates and (topic_of(key) in ("evaluation", "rewards") or not self._plan.trains)
            if (episode := self._first_episode(key)) > last_episode and not is_evaluated:
                advice = "Raise runtime.num_episode too." if self._plan.trains else "Choose a new runtime.output_dir."
                raise Refusal(
                    f"{key} would have no effect: it would hold from episode {episode}, and the run in "
                    f"'{self.stored.directory.path}' ends with episode {last_episode}. {advice}"
                )

    def outdated_records(self) -> tuple[Path, ...]:
        at_once = {key for key in self._steered if self._first_episode(key) == self._open.number}
        changed = {*self._steered, *self._edited}
        return tuple(self._open.outdated_records(at_once | self._edited, changed, self.other_rows))

    def continued(self, metadata: Metadata, new_changes: list[RunChange]) -> Metadata:
        """Return the `metadata` of this launch with the history of the stored run, and with `new_changes`."""
        before, next_evaluation = self.stored.metadata, self.stored.finished + 1
        rescaled, rescored = set(before.rescaled), list(before.rescored)
        if self.rescales and self.stored.finished and self._plan.trains:
            rescaled.add(next_evaluation)
            log.info("Earlier evaluations measured something else, so the best checkpoint is chosen anew from here.")
        if self._open.rescores({*self._steered, *self._edited}):
            rescored.append(self._open.number)
        is_replayable = not (self.other_rows - {"data_path"} or self._open.evaluates_otherwise())
        since = min(before.evaluated_since, next_evaluation) if is_replayable else next_evaluation
        return replace(
            metadata,
            first_settings_version=before.first_settings_version,
            first_position=self.first_position(),
            substitutes=self._substitutes(),
            data=before.data | metadata.data,  # a held-out set may come back
            changes=[*before.changes, *(one for one in new_changes if one.settings or one not in before.changes)],
            rescaled=sorted(rescaled),
            rescored=rescored,
            evaluated_since=since if self.stored.finished else 0,
        )

    def new_changes(self) -> list[RunChange]:
        """Return one `RunChange` for each episode from which something changes."""
        changes = {self._open.number: RunChange(self._open.number, notes=list(self.notes))}
        for key, values in self._differences.values.items():
            episode = self._first_episode(key)
            change = changes.setdefault(episode, RunChange(episode))
            change.settings[key] = list(values)
            if self._differences.is_linked(key):
                change.linked.append(key)
        found = [change for change in changes.values() if change.settings or change.notes]
        if found and not self.stored.fork:
            found[0].earlier_code.update(self._open.earlier_code({*self._steered, *self._edited}))
        return found

    def _first_episode(self, key: str) -> int:
        """Return the episode from which `key` holds. New sampling may have to wait, since samples are never dropped."""
        keys = {key, *(one for one in self._steered if as_of_the_run(one) == COUNTED_FROM.get(key))}
        keys.add(COUNTED_FROM.get(key, key))
        waits = any(topic_of(one) == "sampling" for one in keys & set(self._steered)) and self.keeps_pending
        earlier = [change.episode for change in self.stored.metadata.changes if keys & set(change.settings)]
        return max([self._open.first_unsampled if waits else self._open.number, *earlier])

    def _require_a_warm_up_ahead(self) -> None:
        before, after = self._differences.values.get("algorithm.critic_warmup_episodes", (0, 0))
        if max(before, after) < self._open.number and after > before:
            raise Refusal(
                f"algorithm.critic_warmup_episodes={after} would have no effect: it counts from episode 1, and the run "
                f"goes on with episode {self._open.number}. To train only the critic in the next {after}, set it to "
                f"{self._open.number - 1 + after}."
            )

    @property
    def _owner(self) -> str:
        return "tasks.*" if self._config.tasks else "runtime"

    def _why_not_other_rows(self, setting: str) -> str:
        path = shlex.quote(str(self.stored.directory.path))
        lines = [
            f"The data in {self._owner}.{setting} has changed since the run in '{self.stored.directory.path}' began, "
            "so its episodes would not go on where they stopped.",
            "Point it at the original data, or start a new run. "
            "If the file is the same and is not UTF-8, name its data.encoding.",
        ]
        if "sampling.max_new_tokens" in self._steered:
            lines.append("A new sampling.max_new_tokens can change which rows fit the model's positions.")
        if self._plan.trains:
            command = f"flows.fork {path} NEW_DIR" if setting == "data_path" else f"flows.resume {path}"
            lines.append(f"To go on with the new rows: python -m {command}")
        return "\n".join(lines)


def _compare(stored: StoredRun, config: Config, plan: Plan) -> dict[str, tuple[Any, Any]]:
    """Return the old and new value of each setting that changes what is computed, or holds other weights."""
    before, now = _values(stored.config, config), _values(config, stored.config)
    was = stored.metadata.models
    unused = tuple(f"models.{name}." for name in config.models if name not in {*plan.models, *was})
    found = {
        key: (before[key], now[key])
        for key in now
        if not key.startswith(unused) and _wherever_it_lies(key, before[key]) != _wherever_it_lies(key, now[key])
    }
    for name, identity in model_identities(plan).items():
        key = f"models.{name}.path"
        earlier = was.get(name, identity)
        if was.get(name) == identity:  # it has only moved, or is not used
            found.pop(key, None)
        elif earlier != identity and (identity != now[key] or earlier == NO_WEIGHTS):
            found[key] = before[key], now[key]
    return found


def _values(config: Config, other: Config) -> dict[str, Any]:
    """Return the values to compare. A model, task or stage that only `other` has counts with its defaults."""
    stages = {name: StageConfig() for name in other.workflow.stages} | config.workflow.stages
    evaluation = {name: StageConfig() for name in other.workflow.eval} | config.workflow.eval
    workflow = replace(config.workflow, stages=stages, eval=evaluation)
    models = {name: ModelConfig() for name in other.models} | config.models
    padded = replace(
        config, workflow=workflow, models=models, tasks=dict.fromkeys(other.tasks, TaskConfig()) | config.tasks
    )
    return {key: value for key, value, rules in walk(padded) if not rules.changeable or NOTED.fullmatch(key)}


def _wherever_it_lies(key: str, value: Any) -> Any:
    """Strip the folder from a file of code, which may move."""
    if not (CODE_KEY.fullmatch(key) and value) or is_url(value):
        return value
    return list(map(os.path.basename, value)) if isinstance(value, list) else os.path.basename(value)
