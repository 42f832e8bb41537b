"""A `ClusterCheck` measures each node, the links between pairs of nodes, and collectives among all slots.

The pairs come before the collectives. A broken link would hang those, and only the pairs can say whose it is.
"""

import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from conf.schema.doctor import DoctorConfig
from stages.metrics.counters import growth

# How much crosses the busiest link for each byte of the message, on n ranks.
BUS_FACTOR: dict[str, Callable[[int], float]] = {
    "all_reduce": lambda n: 2 * (n - 1) / n,
    "all_gather": lambda n: (n - 1) / n,
    "reduce_scatter": lambda n: (n - 1) / n,
    "broadcast": lambda n: 1.0,
}
FLOAT_BYTES = 4
SMALLEST, GROWTH = 1024, 8
LARGEST_MB = {"cuda": 256, "cpu": 4}
SECONDS_A_SIZE, MOST_REPEATS = 0.25, 20
TOO_SLOW_S = 0.5  # after a collective that took this long, larger ones are left out
ANSWER_S = 5.0  # for a question that needs no work


@dataclass(frozen=True)
class Timing:
    """A `Timing` has the columns of one line of nccl-tests."""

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
    """Return sizes in bytes that rise to `largest`. Each is a whole number of floats for every rank."""
    unit, sizes = FLOAT_BYTES * ranks, [largest]
    while sizes[-1] // GROWTH >= SMALLEST:
        sizes.append(sizes[-1] // GROWTH)
    return sorted({max(size // unit, 1) * unit for size in sizes})


def rounds_of_pairs(count: int) -> list[list[tuple[int, int]]]:
    """Return a round robin of `count` nodes: each meets every other once, and at most one in a round."""
    circle, rounds = list(range(count + count % 2)), []  # of an odd number, one rests
    for _ in range(len(circle) - 1):
        pairs = [sorted((circle[index], circle[-1 - index])) for index in range(len(circle) // 2)]
        rounds.append([(first, second) for first, second in pairs if second < count])
        circle = [circle[0], circle[-1], *circle[1:-1]]
    return [pairs for pairs in rounds if pairs]


@dataclass
class Answers:
    values: dict[int, Any] = field(default_factory=dict)  # by rank
    errors: dict[int, str] = field(default_factory=dict)


class Probes(Protocol):
    nodes: list[str]  # of each rank
    hosts: list[str]  # the address of each rank's node. Nodes on one machine share it

    def start(self, ranks: Iterable[int]) -> Answers: ...

    def ask(self, method: str, arguments: Mapping[int, tuple[Any, ...]], timeout_s: float) -> Answers:
        """Call a method of `flows.doctor.probe.Probe` on each rank in `arguments`."""


@dataclass
class Node:
    address: str
    ranks: list[int]
    clock_skew_s: float | None = None  # from the driver's clock, less what the question's trip could explain
    sees_run_directory: bool | None = None


@dataclass
class Link:
    round: int
    ranks: tuple[int, int]
    gb_per_s: float | None
    error: str | None
    retransmissions: tuple[int, int]  # of each end's whole host, in that round


@dataclass
class Breakdown:
    during: str
    errors: dict[int, str]  # by rank
    silent: list[int] = field(default_factory=list)  # the failed ranks that no longer answer at all


@dataclass
class Findings:
    device: str
    run_directory: str
    hosts: list[str]
    nodes: list[Node]
    slots: dict[int, dict[str, Any]] = field(default_factory=dict)  # by rank, for those that started
    links: list[Link] = field(default_factory=list)
    counters: dict[str, dict[str, int]] = field(default_factory=dict)  # by host, during the bandwidth test
    collectives: list[Timing] = field(default_factory=list)
    breakdowns: list[Breakdown] = field(default_factory=list)


class ClusterCheck:
    def __init__(self, probes: Probes, settings: DoctorConfig, device: str, marker: Path) -> None:
        """`marker` is a file that the driver has put where the run directory lies."""
        self._probes, self._settings, self._marker = probes, settings, marker
        self._largest = int((settings.largest_mb or LARGEST_MB[device]) * 2**20)
        ranks_on: dict[str, list[int]] = {}
        for rank, node in enumerate(probes.nodes):
            ranks_on.setdefault(node, []).append(rank)
        nodes = [Node(probes.hosts[ranks[0]], ranks) for ranks in ranks_on.values()]
        self.findings = Findings(device, str(marker.parent), probes.hosts, nodes)
        self._healthy: list[int] = []

    def run(self) -> Findings:
        self._start(range(len(self._probes.nodes)))
        self._check_nodes()
        for rank, flops in self._ask_or_drop("a matrix product", "speed", dict.fromkeys(self._healthy, ())).items():
            self.findings.slots[rank]["tflops"] = flops / 1e12
        nodes = [ranks for ranks in map(self._healthy_on, self.findings.nodes) if ranks]
        rounds = rounds_of_pairs(len(nodes))[: self._settings.rounds]
        for number, pairs in enumerate(rounds, 1):
            # GPUs have adapters of their own, so each is paired with the same GPU of the other node.
            rails = [pair for one, other in pairs for pair in zip(nodes[one], nodes[other], strict=False)]
            working = [pair for pair in rails if set(pair) <= set(self._healthy)]
            self._measure_pairs(number, working, more_rounds=number < len(rounds))
        if len(self._healthy) > 1 and not any(link.error for link in self.findings.links):
            self._time_collectives()
        return self.findings

    def _start(self, ranks: Iterable[int]) -> None:
        answers = self._probes.start(ranks)
        self.findings.slots = answers.values | self.findings.slots
        self._healthy = sorted({*self._healthy, *answers.values} - set(answers.errors))
        self.findings.breakdowns += [Breakdown("start", answers.errors)] if answers.errors else []

    def _ask(self, method: str, arguments: Mapping[int, tuple[Any, ...]]) -> Answers:
        return self._probes.ask(method, arguments, self._settings.timeout_s)

    def _ask_or_drop(self, during: str, method: str, arguments: Mapping[int, tuple[Any, ...]]) -> dict[int, Any]:
        """Return the ranks' answers. A rank that fails is recorded in a `Breakdown`, and takes no further part."""
        answers = self._ask(method, arguments)
        if answers.errors:
            silent = self._probes.ask("clock", dict.fromkeys(answers.errors, ()), ANSWER_S).errors
            self.findings.breakdowns.append(Breakdown(during, answers.errors, sorted(silent)))
            self._healthy = [rank for rank in self._healthy if rank not in answers.errors]
        return answers.values

    def _healthy_on(self, node: Node) -> list[int]:
        return [rank for rank in node.ranks if rank in self._healthy]

    def _check_nodes(self) -> None:
        leads = {ranks[0]: node for node in self.findings.nodes if (ranks := self._healthy_on(node))}
        seen = self._ask("sees", dict.fromkeys(leads, (self._marker,))).values  # a dead mount gives no answer
        for rank, node in leads.items():
            node.sees_run_directory, asked = seen.get(rank, False), time.time()
            for told in self._probes.ask("clock", {rank: ()}, ANSWER_S).values.values():
                node.clock_skew_s = told - min(max(told, asked), time.time())

    def _measure_pairs(self, number: int, pairs: list[tuple[int, int]], more_rounds: bool) -> None:
        hosts = self._probes.hosts
        ports = self._ask_or_drop("the bandwidth test", "open_store", {lead: (hosts[lead],) for lead, _ in pairs})
        pairs = [pair for pair in pairs if pair[0] in ports]
        arguments = {
            rank: (hosts[pair[0]], ports[pair[0]], side, self._largest, self._settings.timeout_s)
            for pair in pairs
            for side, rank in enumerate(pair)
        }
        before = self._counters(arguments)
        answers = self._ask("pair", arguments)
        grown = {host: Counter(growth(before.get(host, {}), now)) for host, now in self._counters(arguments).items()}
        for host, counts in grown.items():
            self.findings.counters[host] = dict(counts + Counter(self.findings.counters.get(host)))
        resent = Counter({host: counts["tcp_resent"] + counts["rdma_resent"] for host, counts in grown.items()})
        for one, other in pairs:
            error = answers.errors.get(one) or answers.errors.get(other)
            speed = None if error else answers.values[one] / 1e9
            retransmissions = resent[hosts[one]], resent[hosts[other]]
            self.findings.links.append(Link(number, (one, other), speed, error, retransmissions))
        if answers.errors and more_rounds:  # they may be stuck, or NCCL may have ended them
            self._start(answers.errors)

    def _counters(self, ranks: Iterable[int]) -> dict[str, dict[str, int]]:
        reporters = {self._probes.hosts[rank]: rank for rank in ranks}
        told = self._probes.ask("counters", dict.fromkeys(reporters.values(), ()), ANSWER_S).values
        return {self._probes.hosts[rank]: counts for rank, counts in told.items()}

    def _time_collectives(self) -> None:
        ranks, host = list(self._healthy), self._probes.hosts[self._healthy[0]]
        port = self._ask_or_drop("the rendezvous", "open_store", {ranks[0]: (host,)}).get(ranks[0])
        if not port:
            return
        # The group's own deadline lies past the driver's, which can say who was missing.
        timeout_s = 4 * self._settings.timeout_s
        places = {rank: (host, port, index, len(ranks), timeout_s) for index, rank in enumerate(ranks)}
        self._ask_or_drop("the rendezvous", "join", places)
        for name in BUS_FACTOR if self._healthy == ranks else ():
            repeats = MOST_REPEATS // 4
            for size in message_sizes(self._largest, len(ranks)):
                arguments = dict.fromkeys(ranks, (name, size // FLOAT_BYTES, repeats))
                results = self._ask_or_drop(f"{name} of {size:,} bytes", "collective", arguments)
                if self._healthy != ranks:
                    return
                seconds = statistics.mean(seconds for seconds, _ in results.values())
                for rank, (_, wrong) in results.items():
                    self.findings.slots[rank]["wrong"] = self.findings.slots[rank].get("wrong", 0) + wrong
                wrong = sum(wrong for _, wrong in results.values())
                self.findings.collectives.append(timing(name, size, len(ranks), seconds, wrong))
                if seconds > TOO_SLOW_S:
                    break
                repeats = max(1, min(MOST_REPEATS, int(SECONDS_A_SIZE / (seconds * GROWTH))))
