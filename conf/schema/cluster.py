"""These settings describe the machines and the network between them."""

from dataclasses import dataclass
from typing import Any

from conf.schema.setting import ConfigSection, changeable


@dataclass
class ClusterConfig(ConfigSection):
    address: str | None = changeable(
        None, "A Ray cluster's `host:port`, or `auto`. None: the one in `RAY_ADDRESS`, else embedded."
    )
    device: str = changeable(
        "auto", "What a slot is. `auto`: a GPU if torch can use one.", choices=("auto", "cuda", "cpu")
    )
    num_nodes: int | None = changeable(None, "Nodes to plan for. Default: as found.", at_least=1)
    gpus_per_node: int | None = changeable(None, "Slots a node. Default: as found.", at_least=1)
    gpu: str | None = changeable(
        None,
        "The profile that times are predicted from. Default: the one with the nearest memory.",
        choices=("h100", "h200", "b200", "h20", "a100", "a100_40gb", "l40s", "l4", "rtx4090"),
    )
    gpu_memory_gb: float | None = changeable(None, "GiB a slot. Default: as found.", above=0)
    host_memory_gb: float | None = changeable(None, "GiB a node. Default: as found.", above=0)
    peak_tflops: float | None = changeable(
        None, "A slot's speed, which `mfu` is a share of. Default: a large product is timed.", above=0
    )
    link_gb_per_s: float | None = changeable(
        None, "GB/s from a slot to the others of its node. Default: the profile's.", above=0
    )
    network_gb_per_s: float | None = changeable(
        None, "GB/s from a slot to other nodes: 50 for 400 Gbit/s. Default: the profile's.", above=0
    )
    autoscaling: bool | None = changeable(None, "Whether the cluster adds nodes on demand. Default: as Ray reports.")
    scale_timeout_s: float = changeable(900.0, "How long to wait for an autoscaler's nodes.", above=0)
    placement_timeout_s: float = changeable(60.0, "How long to wait for slots that exist but are taken.", above=0)
    answer_timeout_s: float = changeable(45.0, "How long Ray itself may stay silent before the run stops.", at_least=5)


@dataclass
class NetworkConfig(ConfigSection):
    env: dict[str, Any] = changeable({}, "Variables for every worker and SGLang server.")
    single_node_env: dict[str, Any] = changeable({}, "Further variables for a job on one node.")
    library_dir: str | None = changeable(None, "A folder put first in `LD_LIBRARY_PATH`.")
    profile_script: str | None = changeable(None, "A shell script whose variables each worker takes.")
