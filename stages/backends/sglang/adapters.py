"""`Adapters` sends a trainer's LoRA adapters to a server, which keeps the base model that it loaded."""

import json
import shutil
from collections.abc import Iterator
from threading import Lock

import torch
from torch import Tensor

from stages.backends.sglang.handoff import Handoff
from stages.backends.sglang.lora_support import adapted_stacks
from stages.backends.sglang.server import Server
from stages.distributed.weights import checked
from stages.engines.base import Bucket, ModelSpec, StaleWeights
from stages.model_files.folders import model_config
from stages.model_files.metadata import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from stages.model_files.tensors import write_tensors

NAME = "policy"
SIDES = ("lora_A.weight", "lora_B.weight")


class Adapters:
    """Every rank has an `Adapters`, and gets every bucket. Only the first rank of a replica has a `server`."""

    def __init__(self, spec: ModelSpec, handoff: Handoff, server: Server | None) -> None:
        assert spec.adapters
        self._name, self._lora, self._dtype = spec.name, spec.adapters, spec.format.dtype
        self._handoff, self._server = handoff, server
        self._stacks = adapted_stacks(self._lora, model_config(spec.settings))
        kinds, rank = [kind for stack in self._stacks.values() for kind in stack], self._lora.rank
        self._served: dict[str, tuple[int, int]] = {}  # the shapes of what SGLang stacks, trained or not
        self.trained: dict[str, tuple[int, int]] = {}
        for name, shape in handoff.shapes.items():
            layer = name.removesuffix(".weight")
            if layer.rpartition(".")[2] in kinds:
                shapes = {f"{layer}.{SIDES[0]}": (rank, shape[1]), f"{layer}.{SIDES[1]}": (shape[0], rank)}
                self._served |= shapes
                if any(f".{layer}".endswith(f".{target}") for target in self._lora.targets or kinds):
                    self.trained |= shapes
        self.held: dict[str, Tensor] = {}  # what the server has loaded, in host memory
        self._is_checked, self._checking = True, Lock()

    @property
    def request_fields(self) -> dict[str, str]:
        """Return the fields that select the adapter. Before the first sync there are none: new adapters add 0."""
        return {"lora_path": NAME} if self.held else {}

    def receive(self, buckets: Iterator[Bucket]) -> None:
        arrived = checked(buckets, self.trained)
        tensors = {name: tensor.detach().to("cpu", self._dtype, copy=True) for name, tensor in arrived if self._server}
        if broken := [name for name, tensor in tensors.items() if tensor.isnan().any()]:
            raise StaleWeights(f"{len(broken)} adapters for '{self._name}' are NaN, such as {broken[0]}")
        # SGLang drops or rejects a stack that lacks a member, such as k_proj without q_proj.
        absent = self._served.keys() - self.trained.keys()
        self.load(tensors | {name: torch.zeros(self._served[name], dtype=self._dtype) for name in absent})

    def load(self, tensors: dict[str, Tensor]) -> None:
        if not self._server:
            return
        if self.held:
            self._server.call("/unload_lora_adapter", {"lora_name": NAME})
            self.held = {}
        # SGLang answers a load when its first rank has read the files, so they stay for the others until the next.
        folder = self._server.folder / "adapters"
        shutil.rmtree(folder, ignore_errors=True)
        if not tensors:
            return
        rank, alpha = self._lora.rank, self._lora.alpha or 2 * self._lora.rank
        config = {"peft_type": "LORA", "r": rank, "lora_alpha": alpha, "target_modules": list(self._stacks)}
        folder.mkdir()
        (folder / ADAPTER_CONFIG).write_text(json.dumps(config))
        write_tensors(list(tensors.items()), folder / ADAPTER_WEIGHTS)
        self._server.call("/load_lora_adapter", {"lora_name": NAME, "lora_path": str(folder)})
        self.held, self._is_checked = tensors, False

    def check_once(self) -> None:
        """Compare the adapters in the server's layers with those that were sent. The KV cache must be resident.

        SGLang moves an adapter into its layers only for a request, and then skips what it cannot place.
        """
        with self._checking:
            if self._is_checked or not self._server:
                return
            probe = {"input_ids": [0], "sampling_params": {"max_new_tokens": 1, "temperature": 0}}
            self._server.call("/generate", probe | self.request_fields)
            self._server.call("/begin_weight_update", {})
            try:
                self._handoff.compare_adapters(self._stacked())
            finally:
                self._server.call("/end_weight_update", {})
            self._is_checked = True

    def _stacked(self) -> Iterator[tuple[str, Tensor]]:
        for stacked, stack in self._stacks.items():
            for side in SIDES:
                first = f"{stack[0]}.{side}"
                for parent in (name.removesuffix(first) for name in self.held if name.endswith(f".{first}")):
                    members = [self.held[f"{parent}{kind}.{side}"] for kind in stack]
                    yield f"{parent}{stacked}.{side}", torch.cat(members)
