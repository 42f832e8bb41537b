"""Cuts an episode into chunks of whole groups. What shares a chunk depends on data and settings, never on timing."""

import math

import numpy as np

from stages.batch import Batch


def deal_chunks(
    batch: Batch, missing: np.ndarray, replicas: int, size: int, sharded_forward: bool
) -> list[list[np.ndarray]]:
    """For each replica, the rows of its chunks. With a sharded forward each gets equally many, some of them empty."""
    groups = batch.groups()
    per_chunk = max(size // max(map(len, groups)), 1)
    count = replicas * math.ceil(len(groups) / (replicas * per_chunk))
    chunks = [
        np.concatenate([groups[index] for index in part])
        for part in np.array_split(range(len(groups)), count)
        if len(part)
    ]
    chunks = [rows[missing[rows]] for rows in chunks if missing[rows].any()]
    if sharded_forward:
        chunks += [np.zeros(0, np.int64)] * (-len(chunks) % replicas)
    return [chunks[replica::replicas] for replica in range(replicas)]
