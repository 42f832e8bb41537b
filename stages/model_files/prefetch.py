"""This module downloads models' weights side by side, in a process that can be ended at any moment.

The hub's client has threads that Python waits for at exit, so in the driver a refusal would wait for the download.
"""

import json
import logging
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from conf.schema import ModelConfig
from stages.model_files.folders import download, folder_at_hand, is_on_hub
from stages.model_files.metadata import has_weights
from stages.processes.managed import ManagedProcess, child_environment

POLL_S = 1.0
log = logging.getLogger("rota")


@contextmanager
def prefetching(models: Iterable[ModelConfig]) -> Iterator[Callable[[], None]]:
    """Start to fetch the weights that the hub's cache lacks, and yield a function that waits for them.

    A failure is not reported. `model_folder` meets it again, and says which model it is.
    """
    lacking = {(model.path, model.revision) for model in models if is_on_hub(model) and _lacks_weights(model)}
    if not lacking:
        yield lambda: None
        return
    process = ManagedProcess([sys.executable, "-P", "-m", __name__, json.dumps(list(lacking))], child_environment())

    def wait() -> None:
        """Wait as long as the download takes. The hub's client gives up on a connection that stays silent."""
        log.info("Downloading %s.", ", ".join(sorted(str(path) for path, _ in lacking)))
        while process.exit_status(POLL_S) is None:
            pass

    try:
        yield wait
    finally:
        _end(process)


def _end(process: ManagedProcess) -> None:
    """End the downloads, and remove their unfinished files, which the hub's client would never take up again."""
    files = []
    with suppress(psutil.Error):
        if process.exit_status() is None:
            downloader = psutil.Process(process.pid)
            downloader.suspend()  # so that it opens no more
            files = [Path(file.path) for file in downloader.open_files()]
    process.kill()
    for file in files:
        if file.suffix == ".incomplete":
            file.unlink(missing_ok=True)


def _lacks_weights(model: ModelConfig) -> bool:
    folder = folder_at_hand(model)
    return folder is None or not has_weights(folder)


if __name__ == "__main__":
    with ThreadPoolExecutor() as threads:
        for name, revision in json.loads(sys.argv[1]):
            threads.submit(download, name, revision, True)
