"""What a launch changes in a stored run: in its settings, data and code. It decides from which episode each holds."""

import logging
import shlex
from dataclasses import asdict
from typing import Any

from conf.errors import Refusal
from conf.schema import Config
from conf.steering import REWARDING_ROLLOUTS, topic_of
from flows.launch.differences import Differences
from flows.launch.outdated import OpenEpisode
from flows.launch.run_data import held_out_paths, rating_sets, setting_of
from flows.plan.types import Plan
from flows.store.changes import Change
from flows.store.code import Shipment, code_references
from flows.store.continuity import Past, comparable_config, forget_models

FILES_NAMED = 5
COUNTED_FROM = {"algorithm.overlong_buffer": "sampling.max_new_tokens"}  # so the two change in one episode
log = logging.getLogger("rota")


class Steering:
    """`__init__` refuses what the settings alone rule out. Data and code are looked at later, when they are at hand."""

    def __init__(self, past: Past, config: Config, plan: Plan) -> None:
        self.past, self._plan, self._config = past, plan, comparable_config(config)
        self._allowed = bool(past.fork) or config.runtime.allow_changes
        self._differences = differences = Differences(past, self._config, plan)
        differences.refuse_what_may_not_change(self._allowed)
        self._steered = differences.steered
        self._notes = [f"{key} holds other weights" for key in self._steered if differences.has_other_weights(key)]
        self._edited: set[str] = set()  # the settings whose code was edited
        self._other_rows: set[str] = set()  # the settings whose data has changed
        self._open = OpenEpisode(past, self._config, plan)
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
        best, ever = self._config.workflow.best, set(self.past.metadata.get("data", {})) - {"data_path"}
        before = rating_sets(best, set(map(setting_of, held_out_paths(self.past.config))) or ever)
        now = rating_sets(best, set(map(setting_of, held_out_paths(self._config))))
        other_data = bool(before and now) and (before != now or bool(self._other_rows & now))
        return other_data or "data.train_on" in self._steered or bool(topics & {"rewards", "evaluation"})

    @property
    def keeps_pending(self) -> bool:
        """Whether the samples that wait for a later episode suit the new settings. In a fork they may not."""
        resized = any(topic_of(key) == "data" for key in self._steered)
        return not (resized or "data_path" in self._other_rows)

    def pins(self) -> dict[str, Any]:
        """What the run had pinned, less the commits of the models that are replaced."""
        replaced = {key.split(".")[1] for key in self._steered if key.endswith(".path")}
        pins: dict[str, Any] = forget_models(replaced, self.past.metadata)["pinned"]
        return pins

    def first_position(self) -> int:
        """Of a fork's first prompt in the stream. Other data starts at its beginning."""
        past = self.past
        if not past.fork:
            return int(past.metadata.get("first_position", 0))
        if "data_path" in self._other_rows:
            return 0
        prompts = past.config.runtime.sample_per_episode // past.config.workflow.samples_per_prompt
        stored = past.fork.checkpoint.position
        return past.finished * prompts if stored is None else stored

    def note(self, text: str) -> None:
        self._notes.append(text)

    def compare_data(self, fingerprints: dict[str, str]) -> set[str]:
        """Gives the settings whose rows have changed."""
        for setting, stored in self.past.metadata.get("data", {}).items():
            if fingerprints.get(setting, stored) == stored:
                continue
            if not self.past.fork and (setting == "data_path" or not self._allowed or not self._plan.trains):
                raise Refusal(self._why_not_other_rows(setting))
            self._other_rows.add(setting)
            self.note(f"runtime.{setting} holds other rows")
        before, now = (held_out_paths(config) for config in (self.past.config, self._config))
        self._notes += [f"held-out set {phase} added" for phase in now if phase not in before]
        self._notes += [f"held-out set {phase} removed" for phase in before if phase not in now]
        return self._other_rows

    def compare_code(self, shipment: Shipment) -> None:
        if not (edited := shipment.edited()):
            return
        self._notes += [f"{file} was edited" for file in edited[:FILES_NAMED]]
        if len(edited) > FILES_NAMED:
            self.note(f"{len(edited) - FILES_NAMED} more files were edited")
        for key, reference in code_references(self._config).items():
            if shipment.files_of(reference).intersection(edited):
                self._edited.add(key)

    def require_an_effect(self, last_episode: int) -> None:
        if self.past.finished > last_episode and self._plan.trains:
            raise Refusal(
                f"runtime.num_episode is {last_episode}, but the run has finished {self.past.finished} already."
            )
        if "data_path" in self._other_rows and self.past.finished == last_episode:
            raise Refusal(
                f"The new rows of runtime.data_path would not be trained on: the fork begins after episode "
                f"{last_episode}, and ends with it. Raise runtime.num_episode, which counts its parent's episodes too, "
                "or set runtime.num_data_epochs."
            )
        still_evaluates = self.past.finished < last_episode and self._plan.graphs["eval"]
        for key in self._steered:
            is_evaluated = still_evaluates and (topic_of(key) in ("evaluation", "rewards") or not self._plan.trains)
            if (episode := self._first_episode(key)) > last_episode and not is_evaluated:
                advice = "Raise runtime.num_episode too." if self._plan.trains else "Choose a new runtime.output_dir."
                raise Refusal(
                    f"{key} would have no effect: it would hold from episode {episode}, and the run in "
                    f"'{self.past.directory.path}' ends with episode {last_episode}. {advice}"
                )

    def apply(self) -> dict[str, Any]:
        """Announces the changes and moves away the records that they outdate. Gives what to store with the settings.

        The records go first: if the launch dies in between, the old settings compute them again.
        """
        changes, stored = self._changes(), self.past.metadata
        for change in changes:
            log.warning("Changed from episode %d: %s", change.episode, change.describe())
        if not self.past.fork:
            at_once = {key for key in self._steered if self._first_episode(key) == self._open.number}
            self._open.supersede_outdated(at_once | self._edited, {*self._steered, *self._edited}, self._other_rows)
            if earlier_code := self._open.keep_code_for_a_replay({*self._steered, *self._edited}):
                changes[0].earlier_code.update(earlier_code)
        known = self.past.changes
        changes = [*known, *(change for change in changes if change.settings or change not in known)]
        metadata: dict[str, Any] = {"changes": [asdict(change) for change in changes]}
        rescored = [self._open.number] if self._open.rescores({*self._steered, *self._edited}) else []
        if rescored := [*stored.get("rescored", []), *rescored]:
            metadata["rescored"] = rescored
        next_evaluation = self.past.finished + 1
        metadata["rescaled"] = stored.get("rescaled", [])
        if self.rescales and self.past.finished and self._plan.trains:
            metadata["rescaled"] = sorted({*metadata["rescaled"], next_evaluation})
            log.info("Earlier evaluations measured something else, so the best checkpoint is chosen anew from here.")
        is_replayable = not (self._other_rows - {"data_path"} or self._open.evaluates_otherwise())
        since = min(stored.get("evaluated_since", 0), next_evaluation) if is_replayable else next_evaluation
        return metadata | {"evaluated_since": since if self.past.finished else 0}

    def _changes(self) -> list[Change]:
        """One for each episode from which some hold."""
        changes = {self._open.number: Change(self._open.number, notes=list(self._notes))}
        for key, values in self._differences.values.items():
            episode = self._first_episode(key)
            change = changes.setdefault(episode, Change(episode))
            change.settings[key] = list(values)
            if self._differences.is_linked(key):
                change.linked.append(key)
        return [change for change in changes.values() if change.settings or change.notes]

    def _first_episode(self, key: str) -> int:
        """Finished samples are never thrown away, so new sampling may have to wait an episode."""
        keys = {key, COUNTED_FROM.get(key, key)}
        waits = any(topic_of(one) == "sampling" for one in keys & set(self._steered)) and self.keeps_pending
        earlier = [change.episode for change in self.past.changes if keys & set(change.settings)]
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
        path = shlex.quote(str(self.past.directory.path))
        lines = [
            f"The data in runtime.{setting} has changed since the run in '{self.past.directory.path}' began, so its "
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
