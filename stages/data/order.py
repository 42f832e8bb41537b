"""Which rows an episode takes: a function of the seed and the episode, so there is no cursor to lose."""

import numpy as np

from stages.seeds import derive_seed


def episode_rows(size: int, per_episode: int, episode: int, seed: int, shuffle: bool) -> np.ndarray:
    """Each pass over the data has an order of its own. An episode may span the end of a pass."""
    passes, places = np.divmod(np.arange((episode - 1) * per_episode, episode * per_episode), size)
    if not shuffle:
        return places
    for index in np.unique(passes):
        # RandomState's stream is frozen across NumPy releases, so a run resumes in the same order after an upgrade.
        order = np.random.RandomState(derive_seed(seed, "order", int(index)) % 2**32).permutation(size)
        places[passes == index] = order[places[passes == index]]
    return places
