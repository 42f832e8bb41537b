"""The bytes of real tensors, by torch's own accounts."""

import gc
from itertools import accumulate


def live_bytes():
    import torch

    gc.collect()
    tensors = [item for item in gc.get_objects() if issubclass(type(item), torch.Tensor)]
    storages = {tensor.untyped_storage() for tensor in tensors if tensor.is_cpu and not tensor.is_sparse}
    return sum(storage.nbytes() for storage in storages)


def most_allocated(function):
    """The most bytes of new tensors at any moment."""
    import torch

    gc.collect()  # or what earlier tests left would be freed, and counted, in here
    with torch.profiler.profile(profile_memory=True) as profile:
        function()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))
