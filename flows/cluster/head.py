"""`head.py FD CPUS GPUS FOLDER` starts the embedded Ray cluster, writes its address to a pipe and waits."""

import gc
import logging
import signal
import sys

OBJECT_STORE_BYTES = 2**30  # batches of token ids are small, and Ray spills what does not fit
# Each is a Python process that imports Ray, and the head waits for the last. One machine has no autoscaler, workers
# keep their own logs, and with no dashboard the API server only gathers usage statistics. `ray.init` has no switch.
UNUSED_SERVICES = ("start_monitor", "start_log_monitor", "start_api_server")


def serve(pipe: int, cpus: int, gpus: int, folder: str) -> None:
    gc.disable()  # this process only starts others
    import ray
    from ray._private.node import Node

    for service in UNUSED_SERVICES:
        setattr(Node, service, lambda *_, **__: None)
    context = ray.init(
        "local",
        num_cpus=cpus,
        num_gpus=gpus,
        include_dashboard=False,
        object_store_memory=OBJECT_STORE_BYTES,
        logging_level=logging.ERROR,
        log_to_driver=False,
        _node_ip_address="127.0.0.1",
        _temp_dir=f"{folder}/ray",  # Ray opens its own folder to every user, so that lies inside a private one
    )
    with open(pipe, "w") as stream:
        print(context.address_info["gcs_address"], file=stream)
    while True:
        signal.pause()


if __name__ == "__main__":
    serve(int(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), sys.argv[4])
