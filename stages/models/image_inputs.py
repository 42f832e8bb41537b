"""`ImageInputs` gives a forward pass its images, whether it is packed or padded: features, positions and mask."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stages.distributed.parallelism import TokenShare
from stages.engines.base import Meter
from stages.engines.inputs import ModelInput, PassTokens
from stages.images.families import BIDIRECTIONAL
from stages.images.spans import ImageSpan, each_span
from stages.models.architectures import body_of, decoder_of
from stages.models.tower import Tower
from stages.uploads import upload

LAYOUTS_KEPT = 1024


@dataclass(frozen=True)
class _Given:
    """`_Given` is flat, with an entry for each of this rank's tokens, or for each of its image tokens."""

    is_image: Tensor
    places: Tensor  # of the image tokens
    features: Tensor | None  # [image tokens, levels, width]
    positions: Tensor | None  # [tokens, 3]: Qwen's time, height and width


class ImageInputs:
    """Its hooks change the arguments that transformers' modules pass to each other, for one pass."""

    def __init__(self, model: Any, tower: Tower, device: str) -> None:
        self.tower, self._device, self._body = tower, device, body_of(model)
        self.is_bidirectional = model.config.model_type in BIDIRECTIONAL
        self._has_own_positions = hasattr(self._body, "get_rope_index")
        self._placeholder: int = model.config.image_token_id
        self._given: _Given | None = None
        self._positions_of = lru_cache(LAYOUTS_KEPT)(self._positions_up_to_the_last_image)
        decoder = decoder_of(model)
        model.get_input_embeddings().register_forward_hook(self._place_features)
        decoder.register_forward_pre_hook(self._add_arguments, with_kwargs=True)
        decoder.register_forward_hook(self._forget, always_call=True)
        if self.is_bidirectional:
            self._body.register_forward_pre_hook(self._add_token_types, with_kwargs=True)

    def give(self, tokens: PassTokens, meter: Meter, share: TokenShare | None = None) -> None:
        """Prepare the next pass. An image is encoded or read once, however many of its sequences have it."""
        self._forget()
        if not (self.tower.runs_in_every_pass or any(one.image_spans is not None for one in tokens.inputs)):
            return
        share = share or TokenShare(tokens.size, 0, 1)
        rows, totals = self._feature_rows(tokens)
        rows = share.of(torch.from_numpy(rows), -1).numpy()
        places, features = np.flatnonzero(rows >= 0), None
        if totals or self.tower.runs_in_every_pass:
            # Of a blank image none of the rows are taken, so it gives each parameter a gradient of zero.
            features = self.tower.features(list(totals), meter)
            if totals and len(features) != sum(totals.values()):
                raise ValueError(
                    f"the prompts have {sum(totals.values())} tokens for images to which this model's tower gives "
                    f"{len(features)}. Its processor's files differ from the policy's, or do not suit its config.json"
                )
            features = features.index_select(0, upload(rows[places], self._device))
        positions = share.of(upload(self._positions(tokens), self._device)) if self._has_own_positions else None
        self._given = _Given(upload(rows >= 0, self._device), upload(places, self._device), features, positions)

    def shift(self, sequence: ModelInput) -> int:
        """Return how far the positions after a sequence's images are from the tokens' places in it."""
        if not self._has_own_positions or sequence.image_spans is None:
            return 0
        return self._positions_of(tuple(each_span(sequence.image_spans)))[1]

    def _feature_rows(self, tokens: PassTokens) -> tuple[np.ndarray, dict[str, int]]:
        """Return each token's row among the features, or -1, and the tokens of each image whose features those are."""
        rows, firsts = np.full(tokens.size, -1), {}
        totals: dict[str, int] = {}
        for one, places, positions in zip(tokens.inputs, tokens.places, tokens.positions, strict=True):
            for span in each_span(one.image_spans):
                is_inside = (positions >= span.start) & (positions < span.stop)
                if not is_inside.any():  # a cache has its states
                    continue
                self._require_placeholders(one, span)
                if span.digest not in totals:
                    firsts[span.digest], totals[span.digest] = sum(totals.values()), span.total
                rows[places[is_inside]] = firsts[span.digest] + span.offset + positions[is_inside] - span.start
        return rows, totals

    def _require_placeholders(self, sequence: ModelInput, span: ImageSpan) -> None:
        ids = np.concatenate([sequence.prompt, sequence.response])[span.start : span.stop]
        if len(ids) < span.length or (ids != self._placeholder).any():
            raise ValueError("`image_spans` does not fit the tokens. A stage that moves a prompt's ids must move both")

    def _positions(self, tokens: PassTokens) -> np.ndarray:
        given = np.zeros((tokens.size, 3), np.int64)
        for one, places, positions in zip(tokens.inputs, tokens.places, tokens.positions, strict=True):
            given[places] = positions[:, None] + self.shift(one)
            if one.image_spans is not None:
                own, _ = self._positions_of(tuple(each_span(one.image_spans)))
                is_early = positions < len(own)
                given[places[is_early]] = own[positions[is_early]]
        return given

    def _positions_up_to_the_last_image(self, spans: tuple[ImageSpan, ...]) -> tuple[np.ndarray, int]:
        """Return the model's own positions as [tokens, 3], and the shift of all later tokens."""
        types = torch.zeros((1, spans[-1].stop), dtype=torch.long)
        for span in spans:
            types[0, span.start : span.stop] = 1
        grids = torch.stack([self.tower.grid(span.digest) for span in spans])
        positions, shift = self._body.get_rope_index(torch.zeros_like(types), types, image_grid_thw=grids)
        return positions[:, 0].T.numpy().astype(np.int32), int(shift)

    def _place_features(self, _layer: Any, _args: Any, embeddings: Tensor) -> Tensor:
        if not self._given or self._given.features is None:
            return embeddings
        features = self._given.features[:, 0].to(embeddings.dtype)
        return embeddings.flatten(0, 1).index_copy(0, self._given.places, features).view_as(embeddings)

    def _add_arguments(self, _decoder: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        given = self._given
        if given and given.positions is not None:
            kwargs = kwargs | {"position_ids": given.positions.T.reshape(3, *_shape_of(kwargs))}
        if given and given.features is not None and given.features.shape[1] > 1:
            levels = list(given.features[:, 1:].unbind(1))
            kwargs |= {"visual_pos_masks": given.is_image.view(_shape_of(kwargs)), "deepstack_visual_embeds": levels}
        return args, kwargs

    def _add_token_types(self, _body: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """Let the model make its own mask in a padded pass. The types lie as the ids do, on whichever side they pad."""
        if not (self._given and len(self._given.places)):
            return args, kwargs
        shape = args[0].shape if args else _shape_of(kwargs)
        return args, kwargs | {"token_type_ids": self._given.is_image.view(shape).long()}

    def _forget(self, *_: Any) -> None:
        self._given = None


def _shape_of(kwargs: dict[str, Any]) -> torch.Size:
    """Return the rows and the tokens of a module's input."""
    tokens = kwargs["inputs_embeds"] if kwargs.get("input_ids") is None else kwargs["input_ids"]
    return tokens.shape[:2]
