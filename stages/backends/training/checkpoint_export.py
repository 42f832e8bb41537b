"""A trainer's export from its checkpoint: one tensor at a time, with no engine and no process group."""

from pathlib import Path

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


def export_checkpoint(spec: ModelSpec, config: Config, checkpoint: Path, folder: Path) -> None:
    """Export with no engine or process group: trained weights from `checkpoint`, frozen ones from the model."""
    skeleton, dtype = build_skeleton(spec, model_folder(spec.settings)), spec.format.dtype
    parameters = {plain_name(name): parameter for name, parameter in skeleton.model.named_parameters()}
    shapes = {name: tuple(parameter.shape) for name, parameter in parameters.items() if parameter.requires_grad}
    pieces = read_pieces(checkpoint, shapes, skeleton.non_text)

    def read(name: str) -> Tensor:
        key = f"master/{name}"
        if name in shapes:
            return read_whole(checkpoint, key, pieces[key]).to(dtype)
        # A copy, since a file's mapped tensors would count as sharing their memory.
        return skeleton.layout.read(skeleton.stored_as[name][0]).to(dtype, copy=True)

    chat = load_chat(spec.settings, template_options(config.data))
    export = Export(spec, skeleton, chat, EngineSettings.of(config))
    if export.as_adapter:
        export.write(((name, read(name)) for name in shapes), folder)
    else:
        names = [name for name in parameters if name in shapes or name not in skeleton.non_text]
        export.write(merged(names, read, skeleton.lora), folder)
