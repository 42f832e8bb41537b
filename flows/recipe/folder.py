"""A `RecipeFolder` has a run directory for each step and each set of its inputs. None is ever removed or reused."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from conf.errors import Refusal
from flows.recipe.inputs import Inputs, checksum_of
from flows.store import checksums, durable
from flows.store.directory import RunDirectory

DIGITS = 10  # of the inputs' checksum, in a run directory's name


class RecipeFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def require_free(self, steps: list[str]) -> None:
        if os.path.lexists(self.path) and not self.path.is_dir():
            raise Refusal(f"The recipe's folder '{self.path}' is a file. Name a folder in runtime.output_dir.")
        if RunDirectory(self.path).exists:
            raise Refusal(f"'{self.path}' is a run directory. Give the recipe another runtime.output_dir for its runs.")
        for link in (self.path / step for step in steps):
            if os.path.lexists(link) and not (link.is_symlink() and os.readlink(link).startswith(f"{link.name}-")):
                raise Refusal(
                    f"'{link}' is in the place of the link to the step '{link.name}'. Move it away, or give the recipe "
                    "another runtime.output_dir."
                )

    def directory(self, step: str, inputs: Inputs) -> RunDirectory:
        return RunDirectory(self.path / f"{step}-{checksum_of(inputs)[:DIGITS]}")

    def unknown_directory(self, step: str) -> Path:
        """Return a place that is never written, for checking a step before its inputs are known."""
        return self.path / f"{step}-{'_' * DIGITS}"

    def last_inputs(self, step: str) -> Inputs | None:
        with suppress(checksums.Damaged):  # they only explain why a step is redone
            return checksums.parse_json(self._note(step))
        return None

    def make_current(self, step: str, inputs: Inputs) -> None:
        """Point the link `step` at the run of these inputs, and note them."""
        link, name = self.path / step, self.directory(step, inputs).path.name
        if link.is_symlink() and os.readlink(link) == name:
            return
        with self._writing():
            durable.make_folder(self._note(step).parent)
            durable.write_json(self._note(step), inputs)
            link.unlink(missing_ok=True)
            link.symlink_to(name)

    def forget_current(self, step: str) -> None:
        """Remove the link to a run whose inputs are out of date, so that nobody takes it for the recipe's result."""
        with self._writing():
            (self.path / step).unlink(missing_ok=True)

    def _note(self, step: str) -> Path:
        return self.path / ".inputs" / f"{step}.json"

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise Refusal(f"The recipe's folder '{self.path}' cannot be written: {error}.") from error
