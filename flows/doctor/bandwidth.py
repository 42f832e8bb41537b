"""The formulas of nccl-tests, and who meets whom in the bandwidth test."""

from collections.abc import Callable
from dataclasses import dataclass

# How much crosses the busiest link for each byte of the message, on n ranks.
BUS_FACTOR: dict[str, Callable[[int], float]] = {
    "all_reduce": lambda n: 2 * (n - 1) / n,
    "all_gather": lambda n: (n - 1) / n,
    "reduce_scatter": lambda n: (n - 1) / n,
    "broadcast": lambda n: 1.0,
}
FLOAT_BYTES = 4
SMALLEST, GROWTH = 1024, 8


@dataclass(frozen=True)
class Timing:
    """One line of nccl-tests."""

    collective: str
    size: int
    count: int
    type: str
    redop: str
    root: int
    time_us: float
    algbw: float  # GB/s
    busbw: float
    wrong: int


def timing(collective: str, size: int, ranks: int, seconds: float, wrong: int) -> Timing:
    algbw = size / seconds / 1e9
    count = size // FLOAT_BYTES // (ranks if collective in ("all_gather", "reduce_scatter") else 1)
    redop, root = "sum" if "reduce" in collective else "none", 0 if collective == "broadcast" else -1
    busbw = algbw * BUS_FACTOR[collective](ranks)
    return Timing(collective, size, count, "float", redop, root, seconds * 1e6, algbw, busbw, wrong)


def message_sizes(largest: int, ranks: int) -> list[int]:
    """Rising to `largest`, each a whole number of floats for every rank."""
    unit, sizes = FLOAT_BYTES * ranks, [largest]
    while sizes[-1] // GROWTH >= SMALLEST:
        sizes.append(sizes[-1] // GROWTH)
    return sorted({max(size // unit, 1) * unit for size in sizes})


def rounds_of_pairs(count: int) -> list[list[tuple[int, int]]]:
    """A round robin: no node is in two pairs of a round, and after all rounds each has met every other."""
    circle, rounds = list(range(count + count % 2)), []  # of an odd number, one rests
    for _ in range(len(circle) - 1):
        pairs = [sorted((circle[index], circle[-1 - index])) for index in range(len(circle) // 2)]
        rounds.append([(first, second) for first, second in pairs if second < count])
        circle = [circle[0], circle[-1], *circle[1:-1]]
    return [pairs for pairs in rounds if pairs]
