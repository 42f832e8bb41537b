"""A `BenchmarkServer` runs in lm-eval's process, and turns each failure there into a sentence for the user."""

import os
import traceback
from typing import Any

from conf.errors import Refusal
from stages.processes.imports import collector_paused
from stages.processes.session import Channel


class BenchmarkServer:
    def __init__(self, may_download: bool) -> None:
        # The libraries read these as they are imported. The GPUs and the other cores are the workers'.
        os.environ.update(CUDA_VISIBLE_DEVICES="", DISABLE_MULTIPROC="1")
        if not may_download:
            os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1")
        self._sittings: dict[str, Any] = {}  # by the `repr` of their exam

    def serve(self, channel: Channel) -> None:
        reply: tuple[Any, str | None]
        while True:
            method, exam, *arguments = channel.receive()
            try:
                reply = getattr(self._sitting(exam), method)(*arguments), None
            except Refusal as refusal:
                reply = None, str(refusal)
            except Exception as error:  # in a task's own code, its file or its data
                where = traceback.format_tb(error.__traceback__)[-1]
                reply = None, f"lm-eval failed with {type(error).__name__}: {error}\n{where.rstrip()}"
            channel.send(reply, as_pickle=True)

    def _sitting(self, exam: Any) -> Any:
        with collector_paused():
            from stages.data.benchmarks.sitting import Sitting

        if repr(exam) not in self._sittings:
            self._sittings[repr(exam)] = Sitting(exam)
        return self._sittings[repr(exam)]
