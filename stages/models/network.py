"""A transformers model as a function from rows to its head's outputs, by the packed path or the plain one."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from stages.distributed.weights import Weights
from stages.engines.base import Meter, ModelSpec, RankContext
from stages.model_files.metadata import rope_switch
from stages.model_files.tensors import DTYPES
from stages.models.architectures import body_of
from stages.models.attention import Attend, Pack
from stages.models.heads import reads_classes
from stages.models.kernels import replace_layers
from stages.models.logprobs import chosen_logprobs, plain_logprobs
from stages.models.micro_batches import Row
from stages.models.skeleton import Skeleton


class Network(nn.Module):
    def __init__(self, skeleton: Skeleton, weights: Weights, spec: ModelSpec, rank_context: RankContext) -> None:
        super().__init__()
        self.skeleton, model = skeleton, skeleton.model
        self.model: Any = model
        self.weights, self.lora, self.head, self.device = weights, skeleton.lora, spec.head, rank_context.device
        config = model.config.get_text_config()
        self.packed = skeleton.packed
        # Learned positions end at the table's last row. Rotary ones go on.
        self.context = _context(model)
        self.max_length = math.inf if getattr(config, "rope_parameters", None) or not self.context else self.context
        self._rope_switch = rope_switch(config.to_dict())
        self._dtype = DTYPES[spec.dtype]
        self._vocabulary: int = config.vocab_size
        self._pad: int | None = getattr(config, "pad_token_id", None)
        # An encoder, or a model with its own code, pools its tokens in its own way.
        has_score = isinstance(getattr(model, "score", None), nn.Linear)
        self._pools_itself = spec.head != "lm" and (not has_score or (reads_classes(spec) and model.is_custom_code()))
        self.pad = None if self._pools_itself else self._pad  # that a score is never read at
        self._router_coefficient = _router_coefficient(model) if spec.trains and spec.head == "lm" else 0.0
        self.router_loss: Tensor | None = None  # of the last micro-batch, where the configuration asks for it

        embeddings = {id(layer.weight) for layer in model.modules() if isinstance(layer, nn.Embedding)}
        body = {id(parameter) for parameter in body_of(model).parameters()} - embeddings
        counted = [w for name, w in weights.items() if id(w.parameter) in body and name not in skeleton.non_text]
        self.token_flops = 2 * sum(math.prod(weight.shape) for weight in counted) / spec.tp_size
        layers, width = getattr(config, "num_hidden_layers", 0), getattr(config, "hidden_size", 0)
        self.pair_flops = 4 * layers * width / spec.tp_size
        self.output_flops = 2 * width * (config.vocab_size if spec.head == "lm" else 1)

        fast = self.packed or (rank_context.config.runtime.fast_paths and spec.head == "score")  # an encoder too
        replace_layers(model, fast, self.packed, spec.sharded_forward)
        if self.packed and spec.head == "lm":
            model.lm_head.forward = partial(_lm_head, model.lm_head, model.lm_head.forward)
            # Tied, the embedding's few rows of gradient are added to the head's, with no second table of zeros.
            embedding = model.get_input_embeddings()
            tied = embedding.weight is model.lm_head.weight
            embedding.sparse = tied and self.device == "cpu" and not spec.sharded_forward
        if spec.trains and spec.settings.gradient_checkpointing:
            # transformers' own switch works only in training mode, which would bring dropout back.
            for layer in model.modules():
                if isinstance(layer, GradientCheckpointingLayer):
                    layer.forward = partial(_recomputed, layer.forward)

    def forward(self, rows: Sequence[Row], meter: Meter, temperature: float = 1.0, entropy: bool = False) -> Tensor:
        """In fp32. `lm`: as `chosen_logprobs`; `value`: [response tokens]; `score`: [rows, classes]."""
        if (longest := max(len(row.prompt) + len(row.response) for row in rows)) > self.max_length:
            raise ValueError(f"a sample of {longest} tokens is longer than the model's {self.max_length} positions")
        targets = self._indices([row.response for row in rows])
        if self.head != "lm":  # another model's table may have more spare rows, and sample one
            rows = [Row(*(part.clip(max=self._vocabulary - 1) for part in (row.prompt, row.response))) for row in rows]
        if self.head == "score":
            wanted = [np.array([len(row.prompt) + len(row.response) - 1]) for row in rows]
        else:
            wanted = [len(row.prompt) - 1 + np.arange(len(row.response)) for row in rows]
            if not (self._router_coefficient or longest > self._rope_switch):  # both count the last token
                rows = [Row(row.prompt, row.response[:-1]) for row in rows]  # nothing follows it
        if not self.packed:
            return self._plain(rows, wanted, meter, (targets, temperature, entropy))

        pack = Pack(rows, self.device)
        self.count(meter, pack.size, pack.attended, sum(map(len, wanted)))
        places = self._indices([places[at] for places, at in zip(pack.places, wanted, strict=True)])
        hidden = self.hidden(pack.ids, pack.positions, pack.attend).index_select(0, places)
        return self.model.lm_head(hidden, targets, temperature, entropy) if self.head == "lm" else self._scalar(hidden)

    def must_go_alone(self, rows: Sequence[Row]) -> bool:
        """Whether a row's result would depend on its neighbours."""
        longest = max((len(row.prompt) + len(row.response) for row in rows), default=0)
        return longest > self._rope_switch or (self._pools_itself and self._pad is None)

    def hidden(self, ids: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """[tokens, width] for tokens that lie end to end."""
        embedded = self.model.get_input_embeddings()(ids[None])  # given ids, GPT-2 searches them for padding
        output = self.model.base_model(
            inputs_embeds=embedded, position_ids=positions[None], use_cache=False, attend=attend
        )
        hidden: Tensor = output.last_hidden_state[0]
        return hidden

    def count(self, meter: Meter, tokens: int, attended: int, outputs: int) -> None:
        """Model FLOPs: neither padding nor recomputation counts, and a shared prompt counts once."""
        forward = tokens * self.token_flops + attended * self.pair_flops + outputs * self.output_flops
        meter.tokens += tokens
        meter.flops += forward * (1 if not torch.is_grad_enabled() else 2 if self.lora else 3)

    def _plain(self, rows: Sequence[Row], wanted: list[np.ndarray], meter: Meter, request: tuple[Any, ...]) -> Tensor:
        """Padded on the right, where padding shifts no position."""
        lengths = np.array([len(row.prompt) + len(row.response) for row in rows])
        self.count(meter, int(lengths.sum()), int((lengths * (lengths + 1) // 2).sum()), sum(map(len, wanted)))
        real = np.arange(lengths.max()) < lengths[:, None]
        ids = np.full(real.shape, self._pad if self._pad in range(self._vocabulary) else 0)
        ids[real] = np.concatenate([part for row in rows for part in (row.prompt, row.response)])
        inputs = {"input_ids": self._indices([ids]), "attention_mask": self._indices([real])}
        if self._pools_itself:
            logits: Tensor = self.model(**inputs).logits
            return logits.float()
        places = self._indices([number * real.shape[1] + at for number, at in enumerate(wanted)])
        if self.head == "lm":
            output = self.model(**inputs, use_cache=False)
            if self._router_coefficient and torch.is_grad_enabled() and torch.is_tensor(output.get("aux_loss")):
                self.router_loss = self._router_coefficient * output.aux_loss
            logits = output.logits.flatten(0, 1).index_select(0, places)
            del output  # every position's logits would stay beside the copies made next
            return plain_logprobs(logits, *request)
        hidden = body_of(self.model)(**inputs, use_cache=False).last_hidden_state
        return self._scalar(hidden.flatten(0, 1).index_select(0, places))

    def _scalar(self, hidden: Tensor) -> Tensor:
        result: Tensor = self.model.score(hidden.to(self._dtype)).float()  # Mamba keeps its states in fp32
        return result[:, 0] if self.head == "value" else result

    def _indices(self, parts: list[np.ndarray]) -> Tensor:
        return torch.tensor(np.concatenate(parts), dtype=torch.long, device=self.device)


def _context(model: Any) -> int | None:
    stated = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0
    # RoBERTa counts its positions from after the padding token's id.
    table = getattr(getattr(body_of(model), "embeddings", None), "position_embeddings", None)
    first = table.padding_idx + 1 if isinstance(table, nn.Embedding) and table.padding_idx is not None else 0
    return stated - first if stated > 0 else None


def _router_coefficient(model: Any) -> float:
    """The weight of the experts' balancing loss, which transformers adds only with `output_router_logits`."""
    config = model.config.get_text_config()
    if not getattr(config, "output_router_logits", False):
        return 0.0
    names = ("router_aux_loss_coef", "aux_loss_coef")
    found = (getattr(owner, name) for owner in (model, config) for name in names if hasattr(owner, name))
    return float(next(found, 0.0))


def _lm_head(layer: Any, logits: Callable[[Tensor], Tensor], hidden: Tensor, *request: Any) -> Tensor:
    """Inside the layer's own call, so that ZeRO-3 gathers its weight for the forward and the backward pass."""
    return chosen_logprobs(hidden, layer.weight, *request) if request else logits(hidden)


def _recomputed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    # ZeRO-3 changes the shapes of parameters between the two runs, which torch's check would take for a fault.
    return checkpoint(forward, *args, use_reentrant=False, preserve_rng_state=False, determinism_check="none", **kwargs)
