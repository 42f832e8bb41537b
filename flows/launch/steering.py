"""What a launch changes in a stored run: in its settings, data and code. It decides from which episode each holds."""

import logging
import shlex
from dataclasses import replace
from pathlib import Path

from conf.errors import Refusal
from conf.schema import Config
from conf.steering import REWARDING_ROLLOUTS, topic_of
from flows.launch.differences import Differences
from flows.launch.outdated import OpenEpisode
from flows.launch.run_data import held_out_paths, rating_sets, setting_of
from flows.plan.types import Plan
from flows.store.changes import RunChange
from flows.store.code import Shipment, code_references
from flows.store.continuity import StoredRun, comparable_config
from flows.store.metadata import Metadata, Pins
from flows.store.upgrade import position_of

FILES_NAMED = 5
COUNTED_FROM = {"algorithm.overlong_buffer": "sampling.max_new_tokens"}  # so the two change in one episode
log = logging.getLogger("rota")


class Steering:
    """`__init__` refuses what the settings alone rule out. Data and code are looked at later, when they are at hand."""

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
        """Whether new evaluations cannot be compared with the stored ones."""
        evaluating = {node.stage.model for node in self._plan.graphs["eval"].values()}
        unrated = tuple(f"models.{name}." for name in self._plan.models if name not in evaluating)
        topics = {topic_of(key) for key in (*self._steered, *self._edited) if not key.startswith(unrated)}
        if self._edited & {*REWARDING_ROLLOUTS, *(f"workflow.stages.{name}.op" for name in self._plan.graphs["eval"])}:
            topics.add("rewards")
        best, ever = self._config.workflow.best, set(self.stored.metadata.data) - {"data_path"}
        before = rating_sets(best, set(map(setting_of, held_out_paths(self.stored.config))) or ever)
        now = rating_sets(best, set(map(setting_of, held_out_paths(self._config))))
        other_data = bool(before and now) and (before != now or bool(self.other_rows & now))
        return other_data or "data.train_on" in self._steered or bool(topics & {"rewards", "evaluation"})

    @property
    def keeps_pending(self) -> bool:
        """Whether the samples that wait for a later episode suit the new settings. In a fork they may not."""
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

    def compare(self, fingerprints: dict[str, str], shipment: Shipment) -> None:
        """Note the data sets and the files of code that differ from the stored ones."""
        changed = [key for key, old in self.stored.metadata.data.items() if fingerprints.get(key, old) != old]
        self.other_rows = set(changed)
        self.notes += [f"runtime.{key} holds other rows" for key in changed]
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
            data=before.data | metadata.data,  # a held-out set may come back
            changes=[*before.changes, *(one for one in new_changes if one.settings or one not in before.changes)],
            rescaled=sorted(rescaled),
            rescored=rescored,
            evaluated_since=since if self.stored.finished else 0,
        )

    def new_changes(self) -> list[RunChange]:
        """One for each episode from which some hold."""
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
        """Finished samples are never thrown away, so new sampling may have to wait an episode."""
        keys = {key, COUNTED_FROM.get(key, key)}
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

    def _why_not_other_rows(self, setting: str) -> str:
        path = shlex.quote(str(self.stored.directory.path))
        lines = [
            f"The data in runtime.{setting} has changed since the run in '{self.stored.directory.path}' began, so its "
            "episodes would not go on where they stopped.",
            "Point it at the original data, or start a new run. "
            "If the file is the same and is not UTF-8, name its data.encoding.",
        ]
        if "sampling.max_new_tokens" in self._steered:
            lines.append("A new sampling.max_new_tokens can change which rows fit the model's positions.")
        if self._plan.trains:
            command = f"flows.fork {path} NEW_DIR" if setting == "data_path" else f"flows.resume {path}"
            lines.append(f"To go on with the new rows: python -m {command}")
        return "\n".join(lines)
