"""`tokens/` holds the kept samples' numbers for each token, and the tokenizer that turns their ids into text.

The driver only copies arrays. The viewer decodes a sample's tokens when someone opens it.
"""

from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save
from xxhash import xxh3_64_intdigest

from flows.store import durable
from stages.batch import Batch, Ragged
from stages.chat.tokens import Chat
from stages.data.tokenizer import Tokenizer

LARGEST = float(np.finfo(np.float16).max)
LENGTHS, CHECKSUMS = "lengths", "checksums"  # for each sample: its number of tokens, and a digest of their ids


def tokenizer_file(run_path: Path) -> Path:
    return run_path / "tokens" / "tokenizer.json"


def tokens_file(run_path: Path, phase: str, episode: int) -> Path:
    return run_path / "tokens" / f"{phase}-{episode:06d}.safetensors"


def keep_tokenizer(run_path: Path, tokenizer: Tokenizer) -> None:
    """Store the tokenizer, unless it is one of the few that the `tokenizers` library cannot run."""
    file, content = tokenizer_file(run_path), tokenizer.apply(_serialized).encode()
    if content and not (file.is_file() and file.read_bytes() == content):
        durable.write_file(file, content)


def write_token_values(run_path: Path, phase: str, episode: int, kept: Batch, withheld: np.ndarray) -> None:
    """Write each token's numbers. The `withheld` samples get none, since their tokens would spell a secret."""
    if not all(name in kept and isinstance(kept[name], Ragged) for name in ("response_ids", "loss_mask")):
        return
    shown = kept.select(np.flatnonzero(~withheld))
    lengths, checksums = np.zeros(len(kept), np.int64), np.zeros(len(kept), np.uint64)
    lengths[~withheld] = shown["loss_mask"].lengths
    checksums[~withheld] = np.array([_checksum(ids) for ids in shown["response_ids"]], np.uint64)
    arrays = {name: values.clip(-LARGEST, LARGEST).astype(np.float16) for name, values in _numbers(shown).items()}
    arrays |= {"trained": _trained(shown), LENGTHS: lengths, CHECKSUMS: checksums}
    durable.write_file(tokens_file(run_path, phase, episode), save(arrays))


def read_token_values(run_path: Path, phase: str, episode: int, row: int, ids: list[int]) -> dict[str, np.ndarray]:
    """Return the numbers of the sample in line `row`, or none if those that are stored are not of these `ids`."""
    try:
        arrays = load(tokens_file(run_path, phase, episode).read_bytes())
        lengths, checksums = arrays.pop(LENGTHS), arrays.pop(CHECKSUMS)
    except (OSError, SafetensorError, KeyError):
        return {}
    if row >= len(lengths) or lengths[row] != len(ids) or int(checksums[row]) != _checksum(np.array(ids)):
        return {}
    start = lengths[:row].sum()
    return {name: values[start : start + len(ids)] for name, values in arrays.items()}


def _trained(batch: Batch) -> np.ndarray:
    trained: np.ndarray = batch["loss_mask"].values.astype(bool)
    if "usable" in batch and isinstance(batch["usable"], np.ndarray):
        trained &= np.repeat(batch["usable"].astype(bool), batch["loss_mask"].lengths)
    return trained


def _numbers(batch: Batch) -> dict[str, np.ndarray]:
    """Return what is known of each token. `kl` is the log-ratio that the metric `kl` adds up."""
    lengths = batch["loss_mask"].lengths

    def per_token(*names: str) -> np.ndarray | None:
        for column in (batch[name] for name in names if name in batch):
            if isinstance(column, np.ndarray) and column.ndim == 1:
                return np.repeat(column, lengths).astype(np.float32)
            if isinstance(column, Ragged) and column.empty.ndim == 1 and np.array_equal(column.lengths, lengths):
                return column.values.astype(np.float32)
        return None

    policy = per_token("old_logprobs", "sampler_logprobs", "logprobs")
    numbers = {"advantage": per_token("advantages")}
    for name, other in {"kl": per_token("ref_logprobs"), "reverse_kl": per_token("teacher_logprobs")}.items():
        if policy is not None and other is not None:
            numbers[name] = policy - other
    numbers["logprob"] = policy
    return {name: values for name, values in numbers.items() if values is not None}


def _checksum(ids: np.ndarray) -> int:
    return xxh3_64_intdigest(ids.astype("<i8").tobytes())


def _serialized(chat: Chat) -> str:
    backend = getattr(chat.tokenizer, "backend_tokenizer", None)
    return "" if backend is None else str(backend.to_str())
