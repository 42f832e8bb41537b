"""The settings and the stages of each episode, in a run that was changed on the way."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from conf.schema import Config, with_settings
from conf.schema.setting import frozen
from conf.steering import STEPS_PER_EPISODE
from flows.plan.compiler.compile import stage_graphs
from flows.plan.types import Graph, Plan
from flows.store.changes import RunChange, config_at


class InForce:
    """`config` and `plan` are the newest. An earlier episode is only ever replayed, so it needs no plan of its own."""

    def __init__(self, config: Config, plan: Plan, changes: Sequence[RunChange], run_path: Path) -> None:
        self._config, self._plan, self._changes, self._run_path = config, plan, changes, run_path

    def config(self, episode: int) -> Config:
        config = config_at(self._config, self._changes, episode)
        earlier_code: dict[str, str] = {}
        for change in reversed(self._changes):
            if change.episode > episode:  # a copy holds back to the change that named its code
                earlier_code = {key: copy for key, copy in earlier_code.items() if key not in change.settings}
                earlier_code |= change.earlier_code
        return frozen(with_settings(config, {key: str(self._run_path / copy) for key, copy in earlier_code.items()}))

    def graph(self, episode: int) -> Graph:
        config = self.config(episode)
        if config is self._config:
            return self._plan.graphs["train"]
        # The stages of the evaluation may be in a file that is gone.
        config = replace(config, workflow=replace(config.workflow, eval={}))
        return stage_graphs(config, self._plan.hardware)["train"]

    def just_changed(self, episode: int) -> frozenset[str]:
        return frozenset(key for change in self._changes if change.episode == episode for key in change.settings)

    def steps_changed(self, episode: int) -> bool:
        return any(STEPS_PER_EPISODE & set(change.settings) for change in self._changes if change.episode <= episode)

    def beyond_repeating(self, episode: int) -> set[str]:
        """The episode's stages whose model or step the run no longer has."""
        later = [key for change in self._changes if change.episode > episode for key in change.settings]
        then, now = self.graph(episode), self._plan.graphs["train"]
        gone = {name for name, node in then.items() if name not in now or node.stage.model != now[name].stage.model}
        return gone | _on_changed_models(then, [key for key in later if not key.endswith("url")])


def replaced_stages(before: Graph, now: Graph, keys: Iterable[str]) -> set[str]:
    """Those of `before` that are gone or are bound otherwise, or whose model or code is among the changed `keys`."""
    keys = set(keys)
    rebound = {name for name, node in before.items() if name not in now or node.stage != now[name].stage}
    edited = {name for name in before if keys & {f"workflow.stages.{name}.op", f"workflow.eval.{name}.op"}}
    return rebound | edited | _on_changed_models(before, keys)


def _on_changed_models(graph: Graph, keys: Iterable[str]) -> set[str]:
    models = {key.split(".")[1] for key in keys if key.startswith("models.") and ".optimizer." not in key}
    return {name for name, node in graph.items() if node.stage.model in models}
