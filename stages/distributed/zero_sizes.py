"""These are ZeRO's sizes, in elements. The planner counts with them too, so this module does not import torch."""

MAX_LIVE_PARAMETERS = 10**9  # on a GPU, ZeRO-3 gathers the next layers ahead of time until it has so many


def bucket_elements(bucket_mb: float) -> int:
    return max(1024, int(bucket_mb * 2**20) // 4096 * 1024)
