"""Copies the user's own stages and rewards into the run directory, where the workers of every node find them."""

import importlib.util
import shutil
import sysconfig
from pathlib import Path

from conf.schema import Config
from flows.store import durable

INSTALLED = (sysconfig.get_path("purelib"), sysconfig.get_path("stdlib"))
OWN_PACKAGES = ("conf", "flows", "stages")


def ship_code(config: Config, folder: Path) -> dict[str, str]:
    """From each reference to the one that workers use. Modules are importable with `folder` on the path.

    A file travels with the Python files beside it, and a module with its top-level package.
    """
    stages = (*config.workflow.stages.values(), *config.workflow.eval.values())
    references = {stage.op for stage in stages} | {model.function or "" for model in config.models.values()}
    durable.remove_folder(folder)
    shipped = {}
    homes: dict[Path, Path] = {}
    for reference in sorted(references):
        place, _, name = reference.rpartition(":")
        if place.endswith(".py") and Path(place).is_file():
            home = homes.setdefault(Path(place).parent, folder / f"files-{len(homes)}")
            _copy(Path(place).parent, "*.py", home)
            shipped[reference] = f"{home / Path(place).name}:{name}"
        elif place:
            _copy_module(place.split(".")[0], folder)
    return shipped


def _copy_module(name: str, folder: Path) -> None:
    spec = importlib.util.find_spec(name) if name.isidentifier() and name not in OWN_PACKAGES else None
    if spec is None:
        return
    for root in spec.submodule_search_locations or ():
        if not root.startswith(INSTALLED):
            _copy(Path(root), "**/*.py", folder / name)
    if spec.has_location and not spec.submodule_search_locations and not str(spec.origin).startswith(INSTALLED):
        _copy(Path(str(spec.origin)).parent, "*.py", folder)


def _copy(source: Path, pattern: str, target: Path) -> None:
    for file in list(source.glob(pattern)):
        copied = target / file.relative_to(source)
        copied.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copied)
