"""From each host's packet counters to the host whose link loses them."""

import statistics
from collections.abc import Mapping
from dataclasses import dataclass

from flows.analysis.verdict import Verdict, listed

Counters = Mapping[str, Mapping[str, int]]  # by host, as `stages.metrics.counters` names them
LEAST_RESENT = 30
STANDS_OUT = 10  # times the median host's rate. Such a host is suspect at a fifth of the rate
EQUALLY_INVOLVED = 0.75


@dataclass(frozen=True)
class Protocol:
    name: str
    lossy: float  # the share of packets sent again. TCP finds its pace by losing some; RDMA should lose none
    next_step: str


PROTOCOLS = (
    Protocol(
        "rdma",
        1e-5,
        "RDMA needs the switch queue that has priority flow control. Choose it with NCCL_IB_TC and NCCL_IB_SL "
        "(network=roce, with your site's values in network.env). If other hosts are well, check this port and cable.",
    ),
    Protocol(
        "tcp",
        5e-3,
        "Look for drops and errors there (`ip -s link`, `ethtool -S`), and check the cable, switch port, MTU and "
        "firewall. Until it is fixed, leave the host out of the cluster.",
    ),
)


def packet_loss(counters: Counters) -> Verdict | None:
    """A bad link makes its host's neighbours resend too. But only its own host is at one end of every loss."""
    if len(counters) < 2:
        return None
    for protocol in PROTOCOLS:
        sent, resent, gaps = (
            {host: counts.get(f"{protocol.name}_{name}", 0) for host, counts in counters.items()}
            for name in ("sent", "resent", "gaps")
        )
        rate = {host: resent[host] / max(sent[host], resent[host], 1) for host in counters}
        limit = min(protocol.lossy, max(protocol.lossy / 5, STANDS_OUT * statistics.median(rate.values())))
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
        finding = f"{where} packets. {protocol.name.upper()} retransmissions: {listed(figures)}."
        return Verdict("slow_link", finding, protocol.next_step, hosts=tuple(hosts))
    return None
