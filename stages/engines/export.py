"""Writes a trainer's model for transformers, or its adapters for peft."""

import copy
import shutil
from collections import deque
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from torch import nn

from stages.engines.base import Bucket
from stages.engines.loaded import LoadedModel
from stages.engines.lora import write_adapter_config
from stages.engines.scoring import note_scores_at_eos
from stages.engines.team import gather_objects
from stages.engines.tensor_files import write_model, write_tensors
from stages.model_files import ADAPTER_WEIGHTS, model_folder


def export_model(engine: LoadedModel, folder: Path) -> None:
    """Every rank gathers, and rank 0 writes. All return once the files are there."""
    spec, network = engine.spec, engine.network
    as_adapter = network.lora is not None and spec.settings.lora.export == "adapter"
    buckets: Iterator[Bucket]
    if as_adapter:
        buckets = iter([[(f"base_model.model.{name}", w.whole()) for name, w in network.weights.trainable().items()]])
    else:
        stored = network.stored_names
        buckets = ([(stored.get(name, name), tensor) for name, tensor in bucket] for bucket in engine.weight_buckets())
    try:
        if engine.site.rank == 0:
            folder.mkdir(parents=True, exist_ok=True)
            engine.tokenizer.save_pretrained(folder)
            if spec.head == "score":
                note_scores_at_eos(folder)
            if as_adapter:
                write_tensors(next(buckets), folder / ADAPTER_WEIGHTS)
                write_adapter_config(network.lora, spec, folder)
            else:
                state = network.model.state_dict(keep_vars=True)
                buffers = [(name, tensor) for name, tensor in state.items() if not isinstance(tensor, nn.Parameter)]
                write_model(chain(buckets, [buffers] if buffers else []), folder)
                _write_configs(engine, folder)
    finally:
        deque(buckets, maxlen=0)  # after a failed write too, or the other ranks would wait in their gathers
        gather_objects(None, engine.site.world_size)


def _write_configs(engine: LoadedModel, folder: Path) -> None:
    model: Any = engine.network.model
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    if engine.spec.head != "lm":
        # transformers scores at the last token that is not padding, and this model was trained at EOS.
        pad = engine.tokenizer.pad_token_id
        config.pad_token_id = None if pad == engine.tokenizer.eos_token_id else pad
    config.save_pretrained(folder)
    generation = model_folder(str(engine.spec.settings.path)) / "generation_config.json"
    if engine.spec.head == "lm" and generation.is_file():
        shutil.copyfile(generation, folder / generation.name)
