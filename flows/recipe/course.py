"""A `Course` finds out where each step of a recipe stands, checks those with work left, and runs them in turn."""

import logging
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from conf.errors import Refusal
from conf.keys import with_settings
from conf.schema import Config
from conf.secrets import redactor_for
from flows.cluster.connect import adopt_ray_address
from flows.health.findings import standing_collapse
from flows.launch.prepare import is_finished
from flows.plan.types import Plan
from flows.process.errors import RunFailed, Stopped, scrubbed_errors
from flows.recipe.checking import check_for_a_launch, plan_in_words, without_notices, write_stand_in
from flows.recipe.folder import RecipeFolder
from flows.recipe.inputs import Inputs, changed, inputs_of
from flows.recipe.reading import Recipe, Step, reference_to
from flows.report.model_card import exported_models
from flows.report.terminal import activity, headline
from flows.store.continuity import directory_of
from flows.store.directory import RunDirectory
from stages.model_files.built import one_torch_process
from stages.ops.registry import find_op
from stages.user_code import forget_imported_files

CHANGES_NAMED = 5
GO_ON = "To go on with the recipe, run it again."
log = logging.getLogger("rota")


@dataclass(frozen=True)
class Standing:
    """A `Standing` is where a step stands. Its `inputs` are unknown while it waits for the export of another."""

    config: Config
    inputs: Inputs | None
    is_finished: bool
    words: str


class Course:
    def __init__(self, recipe: Recipe, folder: Path) -> None:
        self.recipe, self.folder = recipe, folder
        self._store = RecipeFolder(folder)
        self._standings: dict[str, Standing] = {}

    def check(self) -> bool:
        """Refuse what the launch of any step would, and return whether a step has work left."""
        log.info("Checking the recipe's steps: %s.", ", ".join(self.recipe.steps))
        self._survey(check_for_a_launch)
        for name, standing in self._standings.items():
            log.info("Step %s: %s.", name, standing.words)
            if standing.inputs is None:
                self._store.forget_current(name)
            elif standing.is_finished:
                self._store.make_current(name, standing.inputs)
            elif standing.inputs != self._store.last_inputs(name):
                self._store.forget_current(name)
        return not all(standing.is_finished for standing in self._standings.values())

    def plans(self) -> str:
        """Say where each step stands, with the plan of each that has work left. Nothing is written."""
        texts: dict[str, str] = {}

        def plan(config: Config) -> Plan:
            found, text = plan_in_words(config)
            texts[str(config.runtime.output_dir)] = redactor_for(config).scrub(text)
            return found

        stand_ins = self._survey(plan)
        parts = []
        for name, standing in self._standings.items():
            parts += [f"Step {name}: {standing.words}.", texts.get(str(standing.config.runtime.output_dir), "")]
        return _with_references("\n\n".join(filter(None, parts)), stand_ins)

    def run(self, launch: Callable[[str, Config], None]) -> None:
        """Call `launch` with the name and the settings of each step that has work left, after `check`."""
        has_worked = False
        for number, step in enumerate(self.recipe.steps.values(), 1):
            if self._standings[step.name].is_finished:
                continue
            try:
                forget_imported_files()  # they may have been edited while the earlier steps ran
                standing = self._standings[step.name] = self._standing(step, {})
                assert standing.inputs is not None
                log.info("Step %d of %d, %s: %s.", number, len(self.recipe.steps), step.name, standing.words)
                self._store.make_current(step.name, standing.inputs)
                if not standing.is_finished:
                    launch(step.name, standing.config)
                    has_worked = True
                    self._standings[step.name] = Standing(standing.config, standing.inputs, True, "finished")
            except Stopped as stop:
                raise Stopped(f"{stop}\n{GO_ON}") from None
            except (RunFailed, Refusal) as error:
                kind = RunFailed if has_worked and isinstance(error, Refusal) else type(error)  # for the exit status
                raise kind(f"{error}\nThe recipe has stopped in its step '{step.name}'. {GO_ON}") from None

    def configs(self) -> dict[str, Config]:
        return {name: standing.config for name, standing in self._standings.items()}

    def summary(self) -> str:
        """Return each finished step's last scores, and where its results are."""
        lines = []
        for name, config in self.configs().items():
            directory, link = directory_of(config), self.folder / name
            collapse = standing_collapse(directory)
            outcome = headline(directory.finished_rows()[-1]) + (f"  collapsed ({collapse.sign})" if collapse else "")
            lines += [f"{name}: {outcome}", f"  Report: {link / 'report.html'}"]
            if directory.export.exists():
                lines.append(f"  Exported model: {link / 'export'}")
        return "\n".join(lines)

    def _survey(self, plan_of: Callable[[Config], Plan]) -> dict[str, Path]:
        """Find each step's standing, and plan those with work left. Return where the stand-ins of exports were."""
        self._store.require_free(list(self.recipe.steps))
        needed = {name for step in self.recipe.steps.values() for name in step.needs}
        with tempfile.TemporaryDirectory(prefix="rota-recipe-") as scratch, one_torch_process(), without_notices():
            stand_ins = {name: Path(scratch, name, "export") for name in needed}
            self._refuse_bad_settings(stand_ins)
            for step in self.recipe.steps.values():
                activity.update(f"checking the step {step.name}")
                with _naming(step, stand_ins):
                    standing = self._standings[step.name] = self._standing(step, stand_ins)
                    if standing.is_finished:
                        continue
                    with scrubbed_errors(redactor_for(standing.config)):
                        plan = plan_of(standing.config)
                        if step.name in needed:
                            write_stand_in(standing.config, exported_models(plan)[0], stand_ins[step.name])
        return stand_ins

    def _refuse_bad_settings(self, stand_ins: dict[str, Path]) -> None:
        """Load the settings of all steps first, so that a typo in the last waits for no slow check of the first."""
        trains: dict[str, bool] = {}
        for step in self.recipe.steps.values():
            with _naming(step, stand_ins):
                workflow = step.config(stand_ins, self._store.unknown_directory(step.name)).workflow
                if idle := next((name for name in step.needs if not trains[name]), None):
                    raise Refusal(f"It names {reference_to(idle)}, but '{idle}' trains no model, and exports none.")
                trains[step.name] = any(stage.when and find_op(stage.op).trains for stage in workflow.stages.values())

    def _standing(self, step: Step, stand_ins: dict[str, Path]) -> Standing:
        upstream = {name: self._standings[name] for name in step.needs}
        finished = {name: directory_of(one.config) for name, one in upstream.items() if one.is_finished}
        exports = stand_ins | {name: directory.export for name, directory in finished.items()}
        config = step.config(exports, self._store.unknown_directory(step.name))
        adopt_ray_address(config.cluster)
        if awaited := [name for name in step.needs if name not in finished]:
            return Standing(config, None, False, f"waits for the export of {' and '.join(awaited)}")
        with scrubbed_errors(redactor_for(config)):
            inputs = inputs_of(config, finished.values())
            directory = self._store.directory(step.name, inputs)
            config = with_settings(config, {"runtime.output_dir": str(directory.path)})
            if is_finished(config):
                return Standing(config, inputs, True, "finished")
        return Standing(config, inputs, False, self._why_it_runs(step, directory, inputs))

    def _why_it_runs(self, step: Step, directory: RunDirectory, inputs: Inputs) -> str:
        if directory.has_work:
            return f"goes on, with {directory.finished_episodes()} of its episodes finished"
        before = self._store.last_inputs(step.name)
        if not (before and (names := changed(before, inputs))):
            return "starts"
        more = f" and {len(names) - CHANGES_NAMED} more" if len(names) > CHANGES_NAMED else ""
        return f"starts anew, for a change in {', '.join(names[:CHANGES_NAMED])}{more}"


@contextmanager
def _naming(step: Step, stand_ins: dict[str, Path]) -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        raise Refusal(_with_references(f"In the step '{step.name}': {refusal}", stand_ins)) from None


def _with_references(text: str, stand_ins: dict[str, Path]) -> str:
    for name, folder in stand_ins.items():
        text = text.replace(str(folder), reference_to(name))
    return text
