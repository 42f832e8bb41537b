"""Waits until a starting Ray cluster has all its nodes: `python -m flows.cluster.await_nodes HOST:PORT COUNT`."""

import sys
import time

from conf.errors import Refusal
from conf.schema import ClusterConfig
from flows.cluster.connect import joined_cluster
from flows.launch.arguments import run_command

TIMEOUT_S = 900  # a container's image may have to be unpacked first


def await_nodes(address: str, count: int) -> None:
    deadline = time.monotonic() + TIMEOUT_S
    while True:
        try:
            with joined_cluster(ClusterConfig(address, device="cpu")) as hardware:
                if len(hardware.nodes or ()) >= count:
                    return
                problem = f"{len(hardware.nodes or ())} of {count} nodes have joined."
        except Refusal as refusal:
            problem = str(refusal)
        if time.monotonic() > deadline:
            raise Refusal(f"The Ray cluster is not complete after {TIMEOUT_S} s. {problem}")
        time.sleep(2)


if __name__ == "__main__":
    run_command(lambda: await_nodes(sys.argv[1], int(sys.argv[2])))
