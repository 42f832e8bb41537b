"""A trainer's export from its checkpoint: one tensor at a time, with no engine and no process group."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from conf.schema import Config
from stages.backends.training.checkpoint import read_pieces, read_whole
from stages.backends.training.export import Export
from stages.chat.loading import load_chat, template_options
from stages.distributed.weights import merged
from stages.engines.base import ModelSpec
from stages.engines.settings import EngineSettings
from stages.internals.peft import plain_name
from stages.model_files.folders import model_folder
from stages.models.skeleton import build_skeleton


@dataclass(frozen=True)
class StoredWeight:
    read: Callable[[], Tensor]
    dtype: torch.dtype

    def whole(self) -> Tensor:
        """A copy, since a file's mapped tensors would count as sharing their memory."""
        return self.read().to(self.dtype, copy=True)


def export_checkpoint(spec: ModelSpec, config: Config, checkpoint: Path, folder: Path) -> None:
    """Export with no engine or process group: trained weights from `checkpoint`, frozen ones from the model."""
    skeleton, dtype = build_skeleton(spec, model_folder(spec.settings)), spec.format.dtype
    parameters = {plain_name(name): parameter for name, parameter in skeleton.model.named_parameters()}
    shapes = {name: tuple(parameter.shape) for name, parameter in parameters.items() if parameter.requires_grad}
    pieces = read_pieces(checkpoint, shapes, skeleton.non_text)
    weights = {}
    for name in parameters:
        if name in shapes:
            key = f"master/{name}"
            weights[name] = StoredWeight(partial(read_whole, checkpoint, key, pieces[key]), dtype)
        elif name not in skeleton.non_text:
            weights[name] = StoredWeight(partial(skeleton.layout.read, skeleton.stored_as[name][0]), dtype)
    chat = load_chat(spec.settings, template_options(config.data))
    export = Export(spec, skeleton, chat, EngineSettings.of(config))
    if export.as_adapter:
        export.write(((name, weights[name].whole()) for name in shapes), folder)
    else:
        export.write(merged(weights, skeleton.lora), folder)
