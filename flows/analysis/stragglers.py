"""`Stragglers` finds the rank that keeps its peers waiting, and tells a slow device from a slow link and uneven data.

Ranks are compared within a step, and the differences are added up over an episode. A diagnosis needs the same
difference in most of the last episodes, of a size that noise does not reach, and at a cost that matters.
"""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import groupby
from operator import itemgetter
from typing import Any

import numpy as np

from flows.analysis.hardware import CHECK_THE_DEVICE, HardwareDiagnosis, listed, packet_loss
from flows.analysis.times import Place, Record, StepTimes, TimesReader, of_the_others

WINDOW, FEWEST_EPISODES, PERSISTENT = 10, 3, 0.8
LEAST_SECONDS, LEAST_SHARE = 1.0, 0.05  # what it must have cost in the window, and of the rank's time
# Times the peers' figure. Processes on shared cores differ far more than GPUs do.
SLOW_DEVICE = {"cuda": 1.15, "cpu": 1.75}
SLOW_LINK = {"cuda": 1.5, "cpu": 2.5}
UNEVEN = 1.3
ALIKE = 0.8  # of the worst rank's excess: another that has this much cannot be told from it
MOST_DIAGNOSES = 4  # of one kind, at one time
COUNTERS = [f"{protocol}_{name}" for protocol in ("tcp", "rdma") for name in ("sent", "resent", "gaps")]
# A rank's seconds in an episode, beside what its peers took.
SECONDS, COMPUTING, DUE, WAITING, PEERS_WAITING, TRANSMITTING, PEERS_TRANSMITTING = range(7)


@dataclass
class Episode:
    number: int
    sums: dict[tuple[Place, ...], np.ndarray] = field(default_factory=dict)  # the figures above, by rank
    uneven: dict[str, tuple[float, float, float]] = field(default_factory=dict)  # by step: work ratio, cost, seconds
    counters: dict[str, Counter[str]] = field(default_factory=dict)


class Stragglers:
    def __init__(self, plan: dict[str, Any]) -> None:
        self.reader = TimesReader(plan)
        self.times: list[StepTimes] = []  # of the episode that was added last
        self._window: deque[Episode] = deque(maxlen=WINDOW)
        self._longest: dict[tuple[Place, ...], StepTimes] = {}  # of each worker group. Diagnoses name its ranks
        self._found: dict[tuple[Any, ...], tuple[int, int, HardwareDiagnosis]] = {}
        self._compared = 0

    def add_run(self, steps: list[Record]) -> list[StepTimes]:
        times = []
        for episode, own in groupby(sorted(steps, key=itemgetter("episode")), itemgetter("episode")):
            if episode:
                self.add(list(own))
                times += self.times
        return times

    def add(self, steps: list[Record]) -> list[HardwareDiagnosis]:
        """Add one episode's steps, and return the diagnoses that are new."""
        self.times = self.reader.read(steps)
        if not steps:
            return []
        episode = Episode(steps[0]["episode"], counters=_counters(steps))
        for step in self.times:
            self._compare(step, episode)
        if episode.sums:
            self._compared += 1
        self._window.append(episode)
        news = []
        for diagnosis in self._judge() if len(self._window) >= FEWEST_EPISODES else ():
            key = diagnosis.kind, diagnosis.hosts, diagnosis.rank if diagnosis.kind == "slow_device" else None
            if key not in self._found:
                news.append(diagnosis)
            first = self._found[key][0] if key in self._found else self._window[0].number
            self._found[key] = first, episode.number, diagnosis
        return news

    def diagnoses(self) -> list[HardwareDiagnosis]:
        """Return every diagnosis that has held at some time, faults first."""
        dated = [
            replace(diagnosis, finding=f"{diagnosis.finding} Seen within episodes {first} to {last}.")
            for first, last, diagnosis in self._found.values()
        ]
        return sorted(dated, key=lambda diagnosis: not diagnosis.fault)

    def in_words(self) -> list[str]:
        return [str(diagnosis) for diagnosis in self.diagnoses()] or [self.all_clear()]

    def all_clear(self) -> str:
        """Return the sentence to show when there is no diagnosis."""
        if not self._compared:
            return "No diagnosis: no stage ran on several ranks that can be compared."
        if self._compared < FEWEST_EPISODES:
            return f"No diagnosis yet: that takes {FEWEST_EPISODES} episodes."
        return f"No fault: in {self._compared} episodes, no rank kept the others waiting persistently."

    def _compare(self, step: StepTimes, episode: Episode) -> None:
        busy = step.work > 0
        if busy.sum() < 2:
            return
        computing, waiting, transmitting = step.computing[busy], step.waiting[busy], step.transmitting[busy]
        load, usual = step.work[busy] / of_the_others(step.work[busy]), of_the_others(computing)
        # The time due grows with more work. It does not shrink with less, since part of a step's cost is fixed.
        figures = [step.seconds[busy], computing, usual * np.maximum(load, 1)]
        figures += [waiting, of_the_others(waiting), transmitting, of_the_others(transmitting)]
        episode.sums.setdefault(step.places, np.zeros((len(figures), len(busy))))[:, busy] += figures
        if step.seconds.max() >= self._longest.setdefault(step.places, step).seconds.max():
            self._longest[step.places] = step
        fullest = load.argmax()
        if load[fullest] >= UNEVEN:
            cost = min(computing[fullest], usual[fullest] * load[fullest]) - usual[fullest]
            episode.uneven[step.name] = float(load[fullest]), float(cost), float(step.seconds.max())

    def _judge(self) -> list[HardwareDiagnosis]:
        devices: list[HardwareDiagnosis] = []
        links: list[HardwareDiagnosis] = []
        for places in self._window[-1].sums:
            history = [episode.sums[places] for episode in self._window if places in episode.sums]
            if len(history) >= FEWEST_EPISODES:
                sums = np.stack(history, axis=1)  # figure, episode, rank
                slow = list(self._slow_devices(sums, self._longest[places]))
                named = {diagnosis.rank for diagnosis in slow}  # a slow processor is slow to send as well
                devices += slow
                links += [link for link in self._slow_links(sums, self._longest[places]) if link.rank not in named]
        if lossy := self._lossy():  # the counters know better: in a ring, the host behind the bad link is late too
            own = next((link for link in links if link.hosts == lossy.hosts), None)
            links = [replace(lossy, finding=f"{lossy.finding} {own.finding}") if own else lossy]
        return devices + links + self._uneven()

    def _slow_devices(self, sums: np.ndarray, step: StepTimes) -> Iterator[HardwareDiagnosis]:
        total = sums.sum(1)
        ranks = _culprits(sums, COMPUTING, DUE, SLOW_DEVICE[self.reader.device])
        for index in ranks[:MOST_DIAGNOSES]:
            spent, due, rank = total[COMPUTING, index], total[DUE, index], step.ranks[index]
            finding = (
                f"{_name(step, index)} computes {spent / due:.1f} times as long as its peers need for that much work, "
                f"which costs {(spent - due) / sums.shape[1]:.2f} s an episode."
            )
            next_step = f"{CHECK_THE_DEVICE} To see inside its steps: profile.episodes=[N] profile.ranks=[{rank}]"
            yield HardwareDiagnosis("slow_device", finding, next_step, hosts=(step.places[index].host,), rank=rank)

    def _slow_links(self, sums: np.ndarray, step: StepTimes) -> Iterator[HardwareDiagnosis]:
        """Diagnose ranks that transmit long and wait little. One may slow its neighbours, so a host gets only one."""
        if self.reader.device == "cpu" and len({place.host for place in step.places}) == 1:
            return
        mean, on_host = sums.mean(1), defaultdict(list)
        excess = mean[TRANSMITTING] - mean[PEERS_TRANSMITTING]
        for index in _culprits(sums, TRANSMITTING, PEERS_TRANSMITTING, SLOW_LINK[self.reader.device]):
            if mean[WAITING, index] - mean[PEERS_WAITING, index] < excess[index] / 4:
                on_host[step.places[index].host].append(index)
        for host, (index, *others) in list(on_host.items())[:MOST_DIAGNOSES]:
            alike = sorted(step.ranks[other] for other in others if excess[other] > ALIKE * excess[index])
            finding = (
                f"{_name(step, index)} transmits for {mean[TRANSMITTING, index]:.2f} s an episode and waits for "
                f"{mean[WAITING, index]:.2f} s, while its peers transmit for {mean[PEERS_TRANSMITTING, index]:.2f} s "
                f"and wait for {mean[PEERS_WAITING, index]:.2f} s."
            )
            finding += f" As slow on that host, so that any may be the cause: rank {listed(alike)}." if alike else ""
            next_step = "Run `python -m flows.doctor` with this run's settings: it measures each rank's link alone."
            rank = None if alike else step.ranks[index]
            yield HardwareDiagnosis("slow_link", finding, next_step, hosts=(host,), rank=rank)

    def _lossy(self) -> HardwareDiagnosis | None:
        """Diagnose packet loss. One burst is no bad link, so the loss must also show without its worst episode."""
        worst = max(self._window, key=lambda episode: sum(map(_resent, episode.counters.values())))
        rest = _added([episode for episode in self._window if episode is not worst])
        return packet_loss(_added(list(self._window))) if packet_loss(rest) else None

    def _uneven(self) -> list[HardwareDiagnosis]:
        """Diagnose uneven data. The rank with the most work may be another in each episode, so none is named."""
        found = []
        for name in self._window[-1].uneven:
            loads, costs, seconds = np.array([one.uneven[name] for one in self._window if name in one.uneven]).T
            often = len(loads) >= max(FEWEST_EPISODES, len(self._window) / 2)
            if often and costs.sum() >= max(LEAST_SECONDS / 2, 2 * LEAST_SHARE * seconds.sum()):
                found.append((costs.sum() / len(self._window), np.median(loads), name))
        if not found:
            return []
        cost, load, name = max(found)
        finding = (
            f"In {name}, the fullest rank gets {load:.1f} times the work of the others, and they wait for it: "
            f"{cost:.2f} s an episode."
        )
        next_step = (
            "Give each rank more samples to even out (runtime.train_global_batch_size, runtime.sample_per_episode), "
            "or limit the longest ones (data.max_prompt_tokens, sampling.max_new_tokens)."
        )
        return [HardwareDiagnosis("uneven_data", finding, next_step, fault=False)]


def _culprits(sums: np.ndarray, own: int, usual: int, factor: float) -> list[int]:
    """Return the ranks whose `own` figure is persistently `factor` times the `usual` one, costliest first."""
    persistent = (sums[own] > factor * sums[usual]).sum(0) >= math.ceil(PERSISTENT * sums.shape[1])
    cost = (sums[own] - sums[usual]).sum(0)
    found = np.flatnonzero(persistent & (cost >= np.maximum(LEAST_SECONDS, LEAST_SHARE * sums[SECONDS].sum(0))))
    return sorted(found.tolist(), key=lambda index: -cost[index])


def _name(step: StepTimes, index: int) -> str:
    pool, slot, host = step.places[index]
    return f"Rank {step.ranks[index]} of {step.model} (slot {slot} of {pool}, on {host})"


def _counters(steps: list[Record]) -> dict[str, Counter[str]]:
    """Return each host's packet counters. Every process reports its whole host's, so only one of them is counted."""
    told: dict[tuple[str, Any], Counter[str]] = defaultdict(Counter)
    for step in steps:
        first = {rank["host"]: rank for rank in reversed(step["ranks"])} if step["slots"] else {}
        for host, rank in first.items():
            if "tcp_sent" in rank or "rdma_sent" in rank:
                process = step["pool"], tuple(step["slots"][:1]), len(step["slots"]), rank["rank"]
                told[host, process].update({name: rank.get(name, 0) for name in COUNTERS})
    return {host: counts for (host, _), counts in sorted(told.items(), key=lambda item: item[1].total())}


def _added(episodes: list[Episode]) -> dict[str, Counter[str]]:
    totals: dict[str, Counter[str]] = defaultdict(Counter)
    for episode in episodes:
        for host, counts in episode.counters.items():
            totals[host].update(counts)
    return totals


def _resent(counts: Counter[str]) -> int:
    return counts["tcp_resent"] + counts["rdma_resent"]
