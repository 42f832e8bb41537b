"""`python -m flows.cluster.await_nodes HOST:PORT COUNT` waits until a starting Ray cluster has all its nodes."""

import sys

from tenacity import Retrying, retry_if_exception_type, stop_after_delay, wait_fixed

from conf.errors import Refusal
from conf.schema import ClusterConfig
from flows.cluster.connect import joined_cluster
from flows.launch.arguments import run_command

TIMEOUT_S = 900  # a container's image may have to be unpacked first


def await_nodes(address: str, count: int) -> None:
    on_refusal = retry_if_exception_type(Refusal)
    retrying = Retrying(retry=on_refusal, wait=wait_fixed(2), stop=stop_after_delay(TIMEOUT_S), reraise=True)
    try:
        retrying(_require_nodes, address, count)
    except Refusal as refusal:
        raise Refusal(f"The Ray cluster is not complete after {TIMEOUT_S} s. {refusal}") from None


def _require_nodes(address: str, count: int) -> None:
    with joined_cluster(ClusterConfig(address, device="cpu")) as hardware:
        joined = len(hardware.nodes or ())
    if joined < count:
        raise Refusal(f"{joined} of {count} nodes have joined.")


if __name__ == "__main__":
    run_command(lambda: await_nodes(sys.argv[1], int(sys.argv[2])))
