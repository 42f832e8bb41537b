"""A `PromptStream` presents the training data as one endless sequence of prompts."""

from dataclasses import dataclass

import numpy as np

from stages.batch import Batch
from stages.data.dataset import Dataset
from stages.seeds import derive_seed


@dataclass(frozen=True)
class PromptStream:
    """The row at a position follows from `seed` alone, so a position is all that a checkpoint needs to hold.

    With 100 rows, positions 0 to 99 are the first pass over the data. Each pass has an order of its own.
    """

    data: Dataset
    seed: int
    shuffle: bool

    def batch(self, positions: range, samples_per_prompt: int) -> Batch:
        """Return the prompts at `positions`. A row's `group_id` is its prompt's index among them."""
        return self.data.batch(self.rows(positions), samples_per_prompt)

    def rows(self, positions: range) -> np.ndarray:
        epochs, rows = np.divmod(np.array(positions), len(self.data))
        for epoch in np.unique(epochs) if self.shuffle else ():
            # RandomState's stream is frozen across NumPy releases, so the order survives an upgrade.
            random = np.random.RandomState(derive_seed(self.seed, "order", int(epoch)) % 2**32)
            rows[epochs == epoch] = random.permutation(len(self.data))[rows[epochs == epoch]]
        return rows
