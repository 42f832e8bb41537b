"""`RayProbes` runs a `Probe` on each slot as a Ray actor. Every call ends by its deadline, even if a probe hangs."""

from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import wait
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from conf.schema import Config
from flows.cluster.devices import library_options
from flows.cluster.link import ask, require_link, send, tidy
from flows.cluster.pools import SlotLocation
from flows.doctor.measurement import Answers
from flows.doctor.probe import Probe

_Actor = ray.remote(num_cpus=0, max_concurrency=4)(Probe)  # so that it can answer while a collective hangs


class RayProbes:
    def __init__(self, config: Config, device: str, locations: Sequence[SlotLocation]) -> None:
        self._config, self._device, self._locations = config, device, locations
        self._actors: dict[int, Any] = {}
        addresses = {node["NodeID"]: node["NodeManagerAddress"] for node in ask(ray.nodes)}
        self.nodes = [location.node for location in locations]
        self.hosts = [addresses[location.node] for location in locations]

    def start(self, ranks: Iterable[int]) -> Answers:
        """Start or restart the probes of `ranks`, and return each one's description of its slot."""
        network, arguments = self._config.network, {}
        for rank in ranks:
            if rank in self._actors:
                tidy(ray.kill, self._actors[rank])
            strategy = NodeAffinitySchedulingStrategy(self.nodes[rank], soft=False)
            self._actors[rank] = ask(_Actor.options(scheduling_strategy=strategy, **library_options(network)).remote)
            arguments[rank] = network, self._device, self._locations[rank].gpu, len(set(self.nodes)) == 1
        return self.ask("configure", arguments, self._config.doctor.start_timeout_s)

    def ask(self, method: str, arguments: Mapping[int, tuple[Any, ...]], timeout_s: float) -> Answers:
        asked = {rank: send(getattr(self._actors[rank], method), *args) for rank, args in arguments.items()}
        wait(asked.values(), timeout_s)
        require_link()  # or every rank would look hung
        answers = Answers()
        for rank, future in asked.items():
            if not future.done():
                answers.errors[rank] = f"no answer in {timeout_s:g} s"
            elif error := future.exception():
                answers.errors[rank] = " ".join(str(getattr(error, "cause", None) or error).split())[:400]
            else:
                answers.values[rank] = future.result()
        return answers

    def close(self) -> None:
        for actor in self._actors.values():
            tidy(ray.kill, actor)
