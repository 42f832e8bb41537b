"""A `Pass` is one forward and backward pass of an update: a whole micro-batch, or some of its sequences.

An agent that rewrites its history gives one sample many sequences, which together may not fit in a pass. A loss needs
the whole sample, so all its outputs are first computed with no gradient. Each pass then puts its own outputs in their
places, and the passes' gradients add up to that of the whole.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from stages.engines.inputs import ModelInput
from stages.models.micro_batches import Splitter
from stages.uploads import upload


@dataclass
class Pass:
    members: list[int]  # the micro-batch's rows of the batch
    is_first: bool = True  # the first pass of a micro-batch reports its loss
    # These are set if the pass has only a part of its micro-batch.
    sequences: list[int] = field(default_factory=list)
    places: np.ndarray | None = None  # of its outputs among the micro-batch's
    all_outputs: Tensor | None = None  # the micro-batch's, with no gradient

    def own(self, inputs: list[ModelInput]) -> list[ModelInput]:
        return [inputs[at] for at in self.sequences] if self.sequences else inputs

    def among_all(self, output: Tensor) -> Tensor:
        if self.all_outputs is None or self.places is None:
            return output
        return self.all_outputs.index_copy(-1, upload(self.places, output.device), output)


def passes_of(members: list[int], outlines: Sequence[ModelInput], splitter: Splitter) -> list[Pass]:
    """Return the passes of the micro-batch whose sequences are `outlines`. Only a sample of several is ever parted."""
    everything = list(range(len(outlines)))
    if len(outlines) == len(members) or splitter.tokens(everything) <= splitter.max_tokens:
        return [Pass(members)]
    bounds = np.cumsum([0, *(len(one.response) for one in outlines)])
    return [
        Pass(members, not number, part, np.concatenate([np.arange(bounds[at], bounds[at + 1]) for at in part]))
        for number, part in enumerate(splitter.split()[0])
    ]
