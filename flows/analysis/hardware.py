"""A `HardwareDiagnosis` is what the doctor or a report has found. Both diagnose lost packets with `packet_loss`."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

MOST_NAMED = 6
CHECK_THE_DEVICE = "Look for throttling, errors and other processes there (`nvidia-smi -q -d PERFORMANCE,ECC`, `top`)."
Counters = Mapping[str, Mapping[str, int]]  # by host, as `stages.metrics.counters` names them
LEAST_RESENT = 30
STANDS_OUT = 10  # a host that resends this many times the median rate is suspect at a fifth of `Transport.lossy`
EQUALLY_INVOLVED = 0.75


@dataclass(frozen=True)
class HardwareDiagnosis:
    kind: str  # such as `slow_device`, `slow_link` or `uneven_data`; docs/troubleshooting.md lists them
    finding: str
    next_step: str
    fault: bool = True  # False for what costs time or is worth knowing while nothing is broken
    hosts: tuple[str, ...] = ()
    rank: int | None = None

    @property
    def title(self) -> str:
        return f"{'Fault' if self.fault else 'Note'}: {self.kind.replace('_', ' ')}"

    def __str__(self) -> str:
        return f"{self.title}. {self.finding}\n  Next: {self.next_step}"


def listed(names: Sequence[object]) -> str:
    shown = [str(name) for name in names[:MOST_NAMED]]
    shown += [f"{len(names) - MOST_NAMED} more"] if len(names) > MOST_NAMED else []
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))


@dataclass(frozen=True)
class Transport:
    name: str
    lossy: float  # the share of packets sent again. TCP finds its pace by losing some; RDMA should lose none
    next_step: str


TRANSPORTS = (
    Transport(
        "rdma",
        1e-5,
        "RDMA needs the switch queue that has priority flow control. Choose it with NCCL_IB_TC and NCCL_IB_SL "
        "(network=roce, with your site's values in network.env). If other hosts are well, check this port and cable.",
    ),
    Transport(
        "tcp",
        5e-3,
        "Look for drops and errors there (`ip -s link`, `ethtool -S`), and check the cable, switch port, MTU and "
        "firewall. Until it is fixed, leave the host out of the cluster.",
    ),
)


def packet_loss(counters: Counters) -> HardwareDiagnosis | None:
    """Diagnose a lossy link. Its host's neighbours resend too, but only its own host is at one end of every loss."""
    if len(counters) < 2:
        return None
    for transport in TRANSPORTS:
        sent, resent, gaps = (
            {host: counts.get(f"{transport.name}_{name}", 0) for host, counts in counters.items()}
            for name in ("sent", "resent", "gaps")
        )
        rate = {host: resent[host] / max(sent[host], resent[host], 1) for host in counters}
        limit = min(transport.lossy, max(transport.lossy / 5, STANDS_OUT * statistics.median(rate.values())))
        if not any(resent[host] >= LEAST_RESENT and rate[host] >= limit for host in counters):
            continue
        all_resent, all_gaps = sum(resent.values()), max(sum(gaps.values()), 1)
        involved = {host: resent[host] / all_resent + gaps[host] / all_gaps for host in counters}
        least = EQUALLY_INVOLVED * max(involved.values())
        hosts = sorted(host for host in counters if involved[host] >= least)
        figures = [
            f"{host} {resent[host]:,} ({100 * rate[host]:.2g}% of its packets)"
            for host in sorted(counters, key=lambda host: -involved[host])
            if resent[host]
        ]
        where = f"The link of {hosts[0]} loses" if len(hosts) == 1 else f"The network between {listed(hosts)} loses"
        finding = f"{where} packets. {transport.name.upper()} retransmissions: {listed(figures)}."
        return HardwareDiagnosis("slow_link", finding, transport.next_step, hosts=tuple(hosts))
    return None
