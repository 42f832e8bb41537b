"""This module carries weights between worker groups, by broadcast or through a folder, and checks what arrives."""

import json
from collections.abc import Iterable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors import SafetensorError
from torch import Tensor

from stages.distributed.process_group import connect
from stages.engines.base import Bucket, StaleWeights
from stages.internals.torch import nccl_group
from stages.model_files.tensors import dtype_name, read_tensor, write_tensors

INDEX = "buckets.json"
WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
RUN = 256


def checksums(bucket: Bucket) -> list[int]:
    """Return a checksum of each tensor's bits. It is computed on the tensor's device, and is the same on any.

    Runs of words are added up with wrap-around, and the runs are weighted by their place.
    """
    sums = []
    for _, tensor in bucket:
        words = tensor.reshape(-1).view(WORDS[tensor.element_size()])
        whole = len(words) // RUN * RUN
        runs = torch.cat([words[:whole].view(-1, RUN).sum(1, dtype=words.dtype), words[whole:]]).long()
        sums.append((runs * torch.arange(1, 2 * len(runs), 2, device=runs.device)).sum() if len(runs) else runs.sum())
    return [int(total) for total in sums]


def _describe(bucket: Bucket) -> list[dict[str, Any]]:
    return [
        {"name": name, "shape": list(tensor.shape), "dtype": dtype_name(tensor.dtype), "checksum": total}
        for (name, tensor), total in zip(bucket, checksums(bucket), strict=True)
    ]


def _damaged(bucket: Bucket, sent: list[dict[str, Any]]) -> list[str]:
    return [entry["name"] for entry, found in zip(sent, _describe(bucket), strict=True) if entry != found]


class WeightChannel:
    """A `WeightChannel` is a process group in which rank 0 sends to the others. Each needs a new store."""

    def __init__(self, host: str, port: int, rank: int, size: int, device: str, timeout_s: float) -> None:
        store, timeout = connect(host, port, "channel", timeout_s), timedelta(seconds=timeout_s)
        self.device = device
        self.group: Any = (nccl_group if device == "cuda" else dist.ProcessGroupGloo)(store, rank, size, timeout)

    def send(self, buckets: Iterable[Bucket]) -> None:
        for bucket in filter(None, buckets):
            header = torch.frombuffer(bytearray(json.dumps(_describe(bucket)).encode()), dtype=torch.uint8)
            for tensor in (torch.tensor([len(header)]), header, *(tensor for _, tensor in bucket)):
                self.broadcast(tensor.to(self.device).contiguous())
        self.broadcast(torch.tensor([0], device=self.device)).item()  # on CUDA, reading it waits for all before it

    def receive(self) -> Iterator[Bucket]:
        """Yield the buckets. After a damaged one, discard the rest, so that the sender can end, and then raise."""
        damaged: list[str] = []
        while length := int(self._take([1], torch.long)):
            sent = json.loads(bytes(self._take([length], torch.uint8).tolist()))
            bucket = [(entry["name"], self._take(entry["shape"], getattr(torch, entry["dtype"]))) for entry in sent]
            damaged += _damaged(bucket, sent)
            if not damaged:
                yield bucket
        if damaged:
            raise StaleWeights(f"'{damaged[0]}' arrived with another checksum than it was sent with")

    def close(self) -> None:
        if self.group is not None:
            self.group.shutdown()
            self.group = None

    def abort(self) -> None:
        """Close a channel whose peer is gone, which NCCL's orderly shutdown would wait for."""
        if self.group is not None:
            self.group.abort()
            self.group = None

    def _take(self, shape: list[int], dtype: torch.dtype) -> Tensor:
        return self.broadcast(torch.empty(shape, dtype=dtype, device=self.device))

    def broadcast(self, tensor: Tensor, root: int = 0) -> Tensor:
        options = dist.BroadcastOptions()
        options.rootRank = root
        self.group.broadcast([tensor], options).wait()
        return tensor


def write_buckets(buckets: Iterable[Bucket], folder: Path) -> list[Path]:
    """Write the buckets, and return the files. The index comes last, so a half-written folder cannot be read."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / INDEX).unlink(missing_ok=True)
    index = {}
    for number, bucket in enumerate(buckets):
        index[write_tensors(bucket, folder / f"bucket-{number}.safetensors").name] = _describe(bucket)
    (folder / INDEX).write_text(json.dumps(index))
    return [folder / name for name in (*index, INDEX)]


def read_buckets(folder: Path) -> Iterator[Bucket]:
    for name, sent in json.loads((folder / INDEX).read_text()).items():
        try:
            bucket = [(entry["name"], read_tensor(folder / name, entry["name"])) for entry in sent]
        except SafetensorError as error:
            raise StaleWeights(f"'{folder / name}' is damaged: {error}") from error
        if damaged := _damaged(bucket, sent):
            raise StaleWeights(f"'{damaged[0]}' in '{folder / name}' has another checksum than it was written with")
        yield bucket
