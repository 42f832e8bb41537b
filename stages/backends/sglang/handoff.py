"""A `Handoff` passes weights to a server through memory: by CUDA IPC where that works, else by shared memory."""

import base64
import json
import os
import pickle
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from stages.backends.sglang.interpreter import server_torch_version
from stages.backends.sglang.server import LOADER, Server
from stages.backends.sglang.weight_loader import checksum, views
from stages.distributed.weights import checked
from stages.engines.base import Bucket, EngineLost, ModelSpec, RankContext, StaleWeights
from stages.internals.torch import IpcTensor, ipc_handle
from stages.model_files.tensors import dtype_name, in_buckets
from stages.models.skeleton import build_skeleton
from stages.models.unused_tensors import OTHER_MODALITIES

ALIGNMENT = 256
ATTENTION_BLOCK = re.compile(r".*?(attn|attention)\.")


class Handoff:
    """Every rank has a `Handoff`, and gets every bucket. Only the first rank of a replica has a `server`."""

    def __init__(self, spec: ModelSpec, rank_context: RankContext, model: Path, server: Server | None) -> None:
        self._spec, self._rank_context, self._server = spec, rank_context, server
        self._dtype = spec.format.dtype
        obstacle = ipc_obstacle(spec) if rank_context.device == "cuda" else None
        self._ipc = rank_context.device != "cpu" and not obstacle
        slower = f"Weights go to SGLang through host memory, which is slower than CUDA IPC: {obstacle}."
        self.warnings = [slower] if obstacle else []
        self._skeleton = build_skeleton(spec, model)
        self.model = self._skeleton.model  # with no data
        self.shapes = {name: weight.shape for name, weight in self.model.named_parameters()}

    @contextmanager
    def together(self) -> Iterator[None]:
        """Make ranks that exchange IPC handles leave this block at once, and all raise if any lost its server."""
        if not self._ipc or self._spec.tp_size == 1:
            yield
            return
        loss = ""
        try:
            yield
        except EngineLost as error:
            loss = str(error)
        losses = [loss] * self._rank_context.world_size
        dist.all_gather_object(losses, loss)
        if any(losses):
            raise EngineLost(max(losses))

    def send(self, buckets: Iterator[Bucket]) -> None:
        with self.together():
            self.order({"action": "erase"})
        # The server knows the tensors as its files have them: an expert at a time, for one.
        self._send_all(self._skeleton.trained_as_stored(checked(buckets, self.shapes)), self._dtype)
        self._send_all(self._untrained(), torch.float32)
        self.order({"action": "check"})

    def compare_adapters(self, tensors: Iterator[tuple[str, torch.Tensor]]) -> None:
        """Raise unless the server's layers hold `tensors`. No other rank takes part."""
        for bucket in in_buckets(tensors, self._rank_context.settings.bucket_mb):
            self._send_by_shared_memory(bucket, self._dtype, action="compare_adapters")

    def _untrained(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Yield the stored tensors that no trainer sends. The server erased them with the other weights."""
        layout = self._skeleton.layout
        keys = [*self._skeleton.untrained_keys(), *(key for key in layout.unused if re.search(OTHER_MODALITIES, key))]
        return ((key, tensor) for key in keys if (tensor := layout.stored.read(key)).is_floating_point())

    def _send_all(self, tensors: Iterator[tuple[str, torch.Tensor]], dtype: torch.dtype) -> None:
        for bucket in in_buckets(tensors, self._rank_context.settings.bucket_mb, unit_of=loaded_with):
            if self._ipc:
                self._send_by_ipc(bucket, dtype)
            elif self._server:
                self._send_by_shared_memory(bucket, dtype)

    def _send_by_shared_memory(self, bucket: Bucket, dtype: torch.dtype, action: str = "load") -> None:
        """Send through an anonymous file, which takes no room in /dev/shm, and which no kill can leave behind."""
        layout, size = self._layout(bucket, dtype)
        with open(os.memfd_create("rota-bucket"), "rb+") as memory:
            memory.truncate(size)
            file = f"/proc/{os.getpid()}/fd/{memory.fileno()}"
            flat = torch.from_file(file, shared=True, size=size, dtype=torch.uint8)
            self.order(self._pack(bucket, layout, flat, dtype) | {"action": action, "file": file, "size": size})

    def _send_by_ipc(self, bucket: Bucket, dtype: torch.dtype) -> None:
        """Offer each rank's copy to the server's rank on the same GPU, so that no process opens another GPU."""
        layout, size = self._layout(bucket, dtype)
        flat = torch.zeros(size, dtype=torch.uint8, device=self._rank_context.device)
        order = self._pack(bucket, layout, flat, dtype)
        rank, tp_size = self._rank_context.rank, self._spec.tp_size
        handle = ipc_handle(flat, device=rank % tp_size)
        handles = [handle] * self._rank_context.world_size
        if tp_size > 1:
            dist.all_gather_object(handles, handle)
        with self.together():  # no rank frees its copy before the server has read it
            self.order(order, [IpcTensor(handle) for handle in handles[rank : rank + tp_size]])
        del flat
        torch.cuda.ipc_collect()

    def _layout(self, bucket: Bucket, dtype: torch.dtype) -> tuple[list[Any], int]:
        layout, size = [], 0
        for name, tensor in bucket:
            length = tensor.numel() * dtype.itemsize
            layout.append((name, list(tensor.shape), size, size + length))
            size += -(-length // ALIGNMENT) * ALIGNMENT
        return layout, size

    def _pack(self, bucket: Bucket, layout: list[Any], flat: torch.Tensor, dtype: torch.dtype) -> dict[str, Any]:
        for (_, view), (_, tensor) in zip(views(flat, layout, dtype), bucket, strict=True):
            view.copy_(tensor.detach())
        return {"action": "load", "layout": layout, "dtype": dtype_name(dtype), "checksum": checksum(flat)}

    def order(self, order: dict[str, Any], tensors: list[Any] | None = None) -> None:
        """Have weight_loader.py carry out `order` on every rank of the server. It travels as a tensor's name."""
        if not self._server:
            return
        report = self._server.folder / "loader-report.jsonl"
        report.write_text("")
        name = json.dumps(order | {"report": str(report)})
        payloads = [pickle.dumps([(name, tensor)]) for tensor in tensors or [torch.zeros(1)] * self._spec.tp_size]
        body = {"serialized_named_tensors": [base64.b64encode(payload).decode() for payload in payloads]}
        self._server.call("/update_weights_from_tensor", body | {"load_format": LOADER, "flush_cache": False})
        findings = [json.loads(line) for line in report.read_text().splitlines()]
        if len(findings) != self._spec.tp_size or any(findings):
            problem = max(findings, default="") or f"only {len(findings)} of its ranks answered"
            raise StaleWeights(f"The SGLang server of '{self._spec.name}' did not take its weights: {problem}")


def loaded_with(name: str) -> str:
    """Return a key that is equal for the tensors that must reach SGLang in one call.

    Some of its loaders fuse projections of one attention block, such as DeepSeek's `q_a_proj` and `kv_a_proj_with_mqa`.
    They hold the first only until the call ends.
    """
    block = ATTENTION_BLOCK.match(name)
    return block[0] if block else name


def ipc_obstacle(spec: ModelSpec) -> str | None:
    # To open an expandable segment, the server needs the right to trace this process, which it seldom has.
    allocator = os.environ.get("PYTORCH_CUDA_ALLOC_CONF", "") + os.environ.get("PYTORCH_ALLOC_CONF", "")
    if "expandable_segments:True" in allocator.replace(" ", ""):
        return "torch's allocator is set to expandable_segments:True"
    # The format of an IPC handle is torch's own, and may change between its releases.
    theirs, ours = (version.partition("+")[0] for version in (server_torch_version(spec.settings), torch.__version__))
    return None if theirs == ours else f"the server has torch {theirs}, and the worker {ours}"
