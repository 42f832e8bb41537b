"""The doctor's course and diagnoses, on probes that stand in for what this machine cannot show."""

import itertools
import json
import time
from collections import Counter
from pathlib import Path

import pytest

from conf.schema.doctor import DoctorConfig
from flows.analysis.hardware import packet_loss
from flows.doctor.diagnosis import as_json, as_text, diagnose
from flows.doctor.measurement import Answers, ClusterCheck, message_sizes, rounds_of_pairs, timing
from flows.doctor.probe import Probe
from stages.metrics import counters


@pytest.mark.parametrize(
    ("collective", "busbw"),
    [("all_reduce", 201.33), ("all_gather", 100.66), ("reduce_scatter", 100.66), ("broadcast", 107.37)],
)
def test_a_gibibyte_in_10_ms_on_16_ranks(collective, busbw):
    line = timing(collective, 2**30, 16, 0.01, 0)
    assert (round(line.algbw, 2), round(line.busbw, 2), line.time_us) == (107.37, busbw, 10_000)


def test_sizes_divide_among_any_ranks():
    assert message_sizes(2**22, 2) == [1024, 8192, 65536, 524288, 2**22]
    assert message_sizes(1, 3) == [12]
    assert all(size % (4 * 511) == 0 for size in message_sizes(2**28, 511))


@pytest.mark.parametrize("count", range(10))
def test_rounds_are_disjoint_and_pair_every_two_nodes_once(count):
    rounds = rounds_of_pairs(count)
    assert all(len({node for pair in pairs for node in pair}) == count // 2 * 2 for pairs in rounds)
    assert sorted(itertools.chain(*rounds)) == list(itertools.combinations(range(count), 2))


class FakeProbes:
    """Nodes of two GPUs. `faults` maps a method and a rank to its answer, or to an exception."""

    def __init__(self, faults, nodes):
        self.nodes = self.hosts = [f"node{rank // 2}" for rank in range(2 * nodes)]
        self.faults = faults

    def start(self, ranks):
        return self.ask("configure", dict.fromkeys(ranks, ()), 1)

    def ask(self, method, arguments, timeout_s):
        assert hasattr(Probe, method)
        answers = Answers()
        for rank, args in arguments.items():
            partners = [other for other in arguments if method == "pair" and arguments[other][1] == args[1]] or [rank]
            usual = self._usual(method, rank)
            answer = next((self.faults[method, one] for one in partners if (method, one) in self.faults), usual)
            if isinstance(answer, Exception):
                answers.errors[rank] = str(answer)
            else:
                answers.values[rank] = usual | answer if method == "configure" else answer
        return answers

    def _usual(self, method, rank):
        slot = {"device": "H100", "uuid": f"GPU-{rank}", "gpu": str(rank % 2), "local_device": 0, "variables": {}}
        slot |= {"hostname": "name", "versions": {"torch": "2.13"}, "shared_memory": 2**34}
        usual = {"configure": slot, "sees": True, "clock": time.time(), "speed": 6e14, "open_store": 1000 + rank}
        return (usual | {"counters": {}, "pair": 2e10, "join": None, "collective": (0.001, 0)})[method]


def measured(faults, nodes=4):
    findings = ClusterCheck(FakeProbes(faults, nodes), DoctorConfig(), "cuda", Path("/runs/.marker")).run()
    diagnoses = diagnose(findings)
    assert all(diagnosis.finding in as_text(findings, diagnoses) for diagnosis in diagnoses)
    assert json.loads(json.dumps(as_json(findings, diagnoses)))["healthy"] == (not any(v.fault for v in diagnoses))
    return [(diagnosis.kind, diagnosis.hosts, diagnosis.rank) for diagnosis in diagnoses]


HANGS = TimeoutError("no answer in 30 s")
ALL_HANG = {("collective", rank): HANGS for rank in range(8)}
NODES = ("node0", "node1", "node2", "node3")


@pytest.mark.parametrize(
    ("faults", "expected"),
    [
        ({}, []),
        ({("configure", 3): OSError("no CUDA device")}, [("no_start", ("node1",), 3)]),
        ({("configure", rank): HANGS for rank in range(8)}, [("no_start", NODES, None)]),
        ({("configure", 0): {"versions": {"torch": "2.11"}}}, [("versions", ("node0",), 0)]),
        ({("configure", 5): {"uuid": "GPU-4"}}, [("shared_device", ("node2",), None)]),
        ({("configure", 2): {"shared_memory": 2**26}}, [("shared_memory", ("node1",), 2)]),
        ({("sees", 4): False}, [("run_directory", ("node2",), None)]),
        ({("sees", 4): HANGS}, [("run_directory", ("node2",), None)]),
        ({("clock", 6): 1e9}, [("clock", ("node3",), None)]),
        ({("speed", 1): 3e14}, [("slow_device", ("node0",), 1)]),
        ({("pair", 5): 2e9}, [("slow_link", ("node2",), 5)]),
        ({("pair", 2): HANGS, ("pair", 3): HANGS}, [("no_link", ("node1",), None)]),
        ({("collective", 7): (0.001, 3)}, [("wrong_results", ("node3",), 7)]),
        (ALL_HANG, [("hung", NODES, None)]),
        ({**ALL_HANG, ("clock", 3): HANGS}, [("lost_rank", ("node1",), 3)]),
    ],
)
def test_each_fault_gets_its_diagnosis_alone(faults, expected):
    assert measured(faults) == expected


@pytest.mark.parametrize("nodes", [3, 5, 64])
def test_a_slow_link_is_found_at_any_size(nodes):
    assert measured({("pair", 4): 2e9}, nodes) == [("slow_link", ("node2",), 4)]


def test_tcpxo_is_a_fault_only_on_one_node_with_its_plugin_on():
    def tcpxo(nodes, **more):
        variables = {"variables": {"NCCL_FASTRAK_IFNAME": "enp6s0", **more}}
        return measured({("configure", rank): variables for rank in range(2 * nodes)}, nodes)

    assert tcpxo(1) == [("network_plugin", ("node0",), None)]
    assert tcpxo(1, NCCL_NET_PLUGIN="none") == tcpxo(2) == []


def counted(protocol, lost, hosts=4, sent=100_000):
    """`lost` maps a sender and a receiver to the packets lost between them."""
    totals = {f"host{host}": Counter({f"{protocol}_sent": sent}) for host in range(hosts)}
    for (sender, receiver), packets in lost.items():
        totals[f"host{sender}"][f"{protocol}_resent"] += packets
        totals[f"host{receiver}"][f"{protocol}_gaps"] += 7 * packets
    return totals


@pytest.mark.parametrize(
    ("lost", "hosts"),
    [
        ({(1, 2): 2100, (2, 3): 1900}, ("host2",)),  # a ring, where the host before it resends more than it does
        ({(0, 2): 900, (1, 2): 900, (3, 2): 900}, ("host2",)),  # only inbound, so it resends nothing
        ({(1, 2): 2000}, ("host1", "host2")),
        ({(0, 1): 900, (1, 2): 900, (2, 3): 900, (3, 0): 900}, ("host0", "host1", "host2", "host3")),
        ({(0, 1): 200, (1, 2): 200, (2, 3): 300, (3, 0): 200}, None),  # TCP feeling for its pace
    ],
)
def test_loss_is_blamed_on_the_host_at_one_end_of_all_of_it(lost, hosts):
    diagnosis = packet_loss(counted("tcp", lost))
    assert (diagnosis and diagnosis.hosts) == hosts


def test_rdma_may_lose_far_less_and_points_to_the_lossless_queue():
    lost = {(1, 2): 60, (2, 3): 60}
    assert packet_loss(counted("tcp", lost)) is None
    assert "NCCL_IB_TC and NCCL_IB_SL" in packet_loss(counted("rdma", lost)).next_step


def test_the_counters_of_all_adapters_add_up(tmp_path, monkeypatch):
    monkeypatch.setattr(counters, "RDMA_ROOT", tmp_path)
    traffic = None
    for value in (10, 25):
        for adapter, file in itertools.product(
            ("mlx5_0", "mlx5_1"), ("counters/port_xmit_packets", "hw_counters/packet_seq_err")
        ):
            path = tmp_path / adapter / "ports" / "1" / file
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{value}\n")
        traffic = traffic or counters.Traffic()
    news = traffic.news()
    assert {name: count for name, count in news.items() if "rdma" in name} == {"rdma_sent": 30, "rdma_resent": 30}
