"""`ServerImages` hands a request's images to `image_processor.py` in the server, each as one file."""

import json
import shutil
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from threading import Lock

from xxhash import xxh3_64_intdigest

from stages.engines.inputs import ModelInput
from stages.images.files import as_png
from stages.images.spans import ImageSpan, each_span
from stages.images.store import ImageStore

WRITERS = 4


class ServerImages:
    """Any number of threads may call `described`."""

    def __init__(self, store: ImageStore, folder: Path) -> None:
        self._store, self._folder = store, folder
        self._written: dict[str, Future[None]] = {}  # by digest
        self._lock, self._writers = Lock(), ThreadPoolExecutor(WRITERS, thread_name_prefix="image")
        self._weight_changes = 0

    def described(self, inputs: Sequence[ModelInput]) -> list[list[str]]:
        """Return the `image_data` of each input, once the files that it names are whole."""
        spans = [list(each_span(one.image_spans)) for one in inputs]
        digests = {span.digest for own in spans for span in own}
        with self._lock:
            for digest in digests - self._written.keys():
                self._written[digest] = self._writers.submit(self._write, digest)
        for digest in digests:
            self._written[digest].result()
        return [list(map(self._description, own)) for own in spans]

    def weights_change(self) -> None:
        """Give every image a new key. SGLang's `flush_cache` keeps the embeddings that the old tower has made."""
        self._weight_changes += 1

    def remove_files(self) -> None:
        """Remove the files. No request may be in progress."""
        self._written.clear()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _description(self, span: ImageSpan) -> str:
        key = xxh3_64_intdigest(span.digest.encode(), seed=self._weight_changes)
        file = str(self._folder / span.digest)
        return json.dumps({"file": file, "start": span.start, "length": span.length, "key": key})

    def _write(self, digest: str) -> None:
        """Write the image as the trainer gets it, so that the server has no rotation or transparency to decide on."""
        self._folder.mkdir(exist_ok=True)
        (self._folder / digest).write_bytes(as_png(self._store.open(digest)))
