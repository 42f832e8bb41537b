"""A checkpoint holds flat ranges of a trainer's parameters, which any rank count and ZeRO stage can join again.

Each rank writes what its optimizer steps: `rank-R-N.safetensors`, with `STATE/PARAMETER` for the fp32 master and the
two moments, and `rank-R.json`, which says where each range belongs. Frozen weights are not stored.
"""

import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from conf.errors import Refusal
from stages.distributed.weights import Weight, Weights
from stages.engines.base import Bucket, RankContext
from stages.internals.deepspeed import Fragment
from stages.model_files.tensors import in_buckets, read_tensor, write_tensors

FORMAT = 1
Piece = dict[str, Any]
FragmentOf = Callable[[Weight], Fragment | None]


def save(
    weights: Weights, fragment_of: FragmentOf, is_sharded: bool, steps: int, rank_context: RankContext, folder: Path
) -> Callable[[], list[Path]]:
    """Snapshot the state, and return its writer. `is_sharded` says whether ZeRO shards it. Split experts' always is."""
    rank, ranks = rank_context.rank, rank_context.world_size
    tensors: Bucket = []
    pieces: dict[str, Piece] = {}
    for number, (name, weight) in enumerate(weights.trainable().items()):
        replica, replicas = rank // weight.split_size, ranks // weight.split_size
        # Where ranks hold the same range, one of them writes it.
        tp_copy = weight.block and weight.split_dim is None
        replica_copy = not (is_sharded or weight.is_expert) and number % replicas != replica
        if tp_copy or replica_copy or not (part := fragment_of(weight)):
            continue
        place = {"shape": weight.shape, "split": _split(weight), "block": weight.block}
        for state, tensor in part.states.items():
            tensors.append((f"{state}/{name}", tensor))
            pieces[f"{state}/{name}"] = place | {"range": [part.start, part.stop]}

    def write(snapshot: Bucket) -> list[Path]:
        folder.mkdir(parents=True, exist_ok=True)
        files = []
        for number, bucket in enumerate(in_buckets(snapshot, rank_context.settings.bucket_mb)):
            files.append(write_tensors(bucket, folder / f"rank-{rank}-{number}.safetensors"))
            for key, _ in bucket:
                pieces[key]["file"] = files[-1].name
        index = folder / f"rank-{rank}.json"
        index.write_text(json.dumps({"format": FORMAT, "ranks": ranks, "steps": steps, "pieces": pieces}))
        return [*files, index]

    if rank_context.device == "cuda":
        snapshot = [(key, tensor.to("cpu", copy=True)) for key, tensor in tensors]
        return lambda: write(snapshot)
    # On a CPU the page cache is the snapshot: writing to it is as quick as a copy, and takes no memory of ours.
    written: Future[list[Path]] = Future()
    try:
        written.set_result(write(tensors))
    except OSError as error:  # raised by the writer on every device, so that no peer is left in a collective
        written.set_exception(error)
    return written.result


def restore(weights: Weights, fragment_of: FragmentOf, folder: Path, untrained: Collection[str]) -> int:
    """Load the state, and return its step count. A rank reads only its share, unless the split has changed."""
    trained = weights.trainable()
    pieces = read_pieces(folder, {name: weight.shape for name, weight in trained.items()}, untrained)
    for name, weight in trained.items():
        start, stop = weight.held_range
        _read(folder, f"master/{name}", pieces[f"master/{name}"], weight, start, weight.held.view(-1)[: stop - start])
        if part := fragment_of(weight):
            for state, tensor in part.states.items():
                _read(folder, f"{state}/{name}", pieces[f"{state}/{name}"], weight, part.start, tensor)
    return int(_index(folder, 0)["steps"])


def read_pieces(
    folder: Path, trained: dict[str, tuple[int, ...]], untrained: Collection[str]
) -> dict[str, list[Piece]]:
    """Return where the ranges of each `STATE/PARAMETER` lie. `trained` has the names and shapes to expect."""
    pieces: dict[str, list[Piece]] = defaultdict(list)
    for rank in range(_index(folder, 0)["ranks"]):
        for key, piece in _index(folder, rank)["pieces"].items():
            pieces[key].append(piece)
    stored = {key.partition("/")[2]: tuple(found[0]["shape"]) for key, found in pieces.items()}
    # An older checkpoint also holds a vision tower, or adapters on it, which text never changed.
    stored = {name: shape for name, shape in stored.items() if re.sub(r"\.lora_[AB]\.", ".", name) not in untrained}
    if differing := sorted(stored.items() ^ trained.items()):
        raise Refusal(
            f"The checkpoint '{folder}' is of another model or other LoRA settings, as to '{differing[0][0]}'."
        )
    return pieces


def read_whole(folder: Path, key: str, pieces: list[Piece]) -> Tensor:
    """Return one tensor in fp32, from the ranges of all the ranks that wrote it."""
    split = pieces[0]["split"]
    dim, count = (split["dim"], split["of"]) if split else (0, 1)
    shape = [size // count if axis == dim else size for axis, size in enumerate(pieces[0]["shape"])]
    blocks = torch.empty(count, math.prod(shape))
    for number, block in enumerate(blocks):
        _copy(folder, key, (p for p in pieces if p["block"] == number), 0, block)
    return torch.cat([block.view(shape) for block in blocks], dim) if split else blocks.view(shape)


def _split(weight: Weight) -> dict[str, int] | None:
    return None if weight.split_dim is None else {"dim": weight.split_dim, "of": weight.split_size}


def _index(folder: Path, rank: int) -> dict[str, Any]:
    index: dict[str, Any] = json.loads((folder / f"rank-{rank}.json").read_text())
    if index["format"] != FORMAT:
        raise Refusal(
            f"The checkpoint '{folder}' has format {index['format']}; this release reads {FORMAT}. Upgrade Rota."
        )
    return index


def _read(folder: Path, key: str, pieces: list[Piece], weight: Weight, start: int, target: Tensor) -> None:
    """Fill `target` with this rank's flattened block of the tensor, from `start` on."""
    split = pieces[0]["split"]
    if split == _split(weight):
        _copy(folder, key, (p for p in pieces if not split or p["block"] == weight.block), start, target)
        return
    whole = read_whole(folder, key, pieces)
    target.copy_(weight.block_of(whole).reshape(-1)[start : start + len(target)])


def _copy(folder: Path, key: str, pieces: Iterable[Piece], start: int, target: Tensor) -> None:
    filled = 0
    for piece in pieces:
        first, last = piece["range"]
        low, high = max(first, start), min(last, start + len(target))
        if low < high:
            target[low - start : high - start] = read_tensor(folder / piece["file"], key)[low - first : high - first]
            filled += high - low
    if filled != len(target):
        raise ValueError(f"the checkpoint '{folder}' holds {filled} of {len(target)} values of '{key}'")
