"""The machines, and the network between them."""

from dataclasses import dataclass
from typing import Any

from conf.schema.setting import ConfigSection, setting


@dataclass
class ClusterConfig(ConfigSection):
    address: str | None = setting(
        None, "A Ray cluster's `host:port`, or `auto`. None: the one in `RAY_ADDRESS`, else embedded.", changeable=True
    )
    device: str = setting(
        "auto", "What a slot is. `auto`: a GPU if torch can use one.", choices=("auto", "cuda", "cpu"), changeable=True
    )
    num_nodes: int | None = setting(None, "Nodes to plan for. Default: as found.", at_least=1, changeable=True)
    gpus_per_node: int | None = setting(None, "Slots a node. Default: as found.", at_least=1, changeable=True)
    gpu: str | None = setting(
        None,
        "The profile that times are predicted from. Default: the one with the nearest memory.",
        choices=("h100", "h200", "b200", "h20", "a100", "a100_40gb", "l40s", "l4", "rtx4090"),
        changeable=True,
    )
    gpu_memory_gb: float | None = setting(None, "GiB a slot. Default: as found.", above=0, changeable=True)
    host_memory_gb: float | None = setting(None, "GiB a node. Default: as found.", above=0, changeable=True)
    peak_tflops: float | None = setting(
        None, "A slot's speed, which `mfu` is a share of. Default: a large product is timed.", above=0, changeable=True
    )
    link_gb_per_s: float | None = setting(
        None, "GB/s from a slot to the others of its node. Default: the profile's.", above=0, changeable=True
    )
    network_gb_per_s: float | None = setting(
        None, "GB/s from a slot to other nodes: 50 for 400 Gbit/s. Default: the profile's.", above=0, changeable=True
    )
    autoscaling: bool | None = setting(
        None, "Whether the cluster adds nodes on demand. Default: as Ray reports.", changeable=True
    )
    scale_timeout_s: float = setting(900.0, "How long to wait for an autoscaler's nodes.", above=0, changeable=True)
    placement_timeout_s: float = setting(
        60.0, "How long to wait for slots that exist but are taken.", above=0, changeable=True
    )
    answer_timeout_s: float = setting(
        45.0, "How long Ray itself may stay silent before the run stops.", at_least=5, changeable=True
    )


@dataclass
class NetworkConfig(ConfigSection):
    env: dict[str, Any] = setting({}, "Variables for every worker and SGLang server.", changeable=True)
    single_node_env: dict[str, Any] = setting({}, "Further variables for a job on one node.", changeable=True)
    library_dir: str | None = setting(None, "A folder put first in `LD_LIBRARY_PATH`.", changeable=True)
    profile_script: str | None = setting(None, "A shell script whose variables each worker takes.", changeable=True)
