"""Workers run copies of the user's code. Tracebacks name the originals instead, since those are the ones to edit."""

import logging
from importlib.util import find_spec
from pathlib import Path

from flows.runtime.inputs import Prepared


class OriginalPaths(logging.Filter):
    def __init__(self, prepared: Prepared) -> None:
        stages = [node.stage for graph in prepared.plan.graphs.values() for node in graph.values()]
        functions = [placed.spec.settings.function for placed in prepared.plan.models.values()]
        self._originals: dict[str, str] = {}
        for original in [*(stage.op for stage in stages), *filter(None, functions), prepared.config.algorithm.loss]:
            place, copy = original.rpartition(":")[0], prepared.code.get(original, original).rpartition(":")[0]
            package = place.split(".")[0]
            if place.endswith(".py"):
                self._originals[f"{Path(copy).parent}/"] = f"{Path(place).parent}/"
            elif package and (found := find_spec(package)) and found.origin:
                source = Path(found.origin).parent if found.submodule_search_locations else Path(found.origin)
                self._originals[str(prepared.directory.path / "code" / source.name)] = str(source)

    def restore(self, text: str) -> str:
        for copy, original in self._originals.items():
            text = text.replace(f'File "{copy}', f'File "{original}')
        return text

    def filter(self, record: logging.LogRecord) -> bool:
        record.msg, record.args = self.restore(record.getMessage()), ()
        return True
