"""What a run directory says of its run, read once for the report and for a comparison."""

import json

from conf.errors import Refusal
from flows.analysis.stragglers import Stragglers
from flows.store.directory import RunDirectory


class History:
    def __init__(self, directory: RunDirectory) -> None:
        directory.require()
        self.directory, self.settings = directory, directory.settings()
        try:
            self.plan = json.loads((directory.path / "plan.json").read_bytes())
            self.metrics, self.steps = directory.metrics.read(), directory.steps.read()
        except (OSError, ValueError) as error:
            raise Refusal(f"The plan, metrics or steps in '{directory.path}' cannot be read: {error}") from error
        self.stragglers = Stragglers(self.plan)
        self.times = self.stragglers.add_run(self.steps)
