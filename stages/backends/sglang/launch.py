"""This module builds the flags and the environment of one replica's server."""

import os
from pathlib import Path

from stages.backends.sglang.interpreter import cuda_runtime_folders
from stages.backends.sglang.lora_support import adapted_stacks
from stages.backends.sglang.sizes import LARGEST_NUCLEUS, server_sizes
from stages.backends.sglang.support import needs_triton
from stages.engines.base import ModelSpec, RankContext
from stages.model_files.folders import config_at_hand
from stages.seeds import derive_seed

# They describe the worker's process group or its allocator. SGLang makes a group of its own, and its memory saver
# cannot work with expandable segments.
NOT_INHERITED = {
    *("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"),
    *("TORCHELASTIC_USE_AGENT_STORE", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"),
}


def server_flags(spec: ModelSpec, rank_context: RankContext, model: Path) -> list[str]:
    settings = rank_context.settings
    workload = settings.workload.for_model(spec, rank_context.world_size)
    flags = [
        f"--model-path={model.absolute()}",
        f"--dtype={spec.format.torch_name}",
        f"--tp-size={spec.tp_size}",
        f"--ep-size={spec.ep_size}",
        f"--random-seed={derive_seed(settings.seed, spec.name, rank_context.rank) % 2**31}",
        "--weight-version=0",
        f"--grammar-backend={'llguidance' if settings.serves_an_agent else 'none'}",
        "--log-level=warning",  # at `info` it prints its API key
        "--sleep-on-idle",
    ]
    if not (settings.has_stop_strings or settings.serves_an_agent):
        flags.append("--skip-tokenizer-init")  # the server gets token ids, and needs text only to stop at a string
    if settings.top_k > LARGEST_NUCLEUS:
        flags.append(f"--sampling-mask-max-tokens={settings.top_k}")
    if spec.settings.trust_remote_code:
        flags.append("--trust-remote-code")
    if settings.replay_routing:
        flags.append("--enable-return-routed-experts")
    if spec.adapters:
        stacks = adapted_stacks(spec.adapters, config_at_hand(spec.settings) or {})
        flags += ["--lora-target-modules", *stacks, "--enable-lora", f"--max-lora-rank={spec.adapters.rank}"]
        flags.append("--max-loras-per-batch=1")
        if rank_context.device == "cpu":
            flags.append("--lora-backend=torch_native")
    if rank_context.device == "cpu":
        flags += ["--device=cpu", "--attention-backend=torch_native", "--disable-overlap-schedule"]
        flags += [f"--max-total-tokens={max(8192, 2 * workload.longest_sample)}"]
    else:
        sizes = server_sizes(spec, workload)
        flags += [
            f"--mem-fraction-static={sizes.memory_fraction}",
            f"--max-total-tokens={sizes.tokens}",
            f"--max-running-requests={sizes.requests}",
            f"--cuda-graph-max-bs-decode={sizes.requests}",  # a larger batch would decode without a graph
        ]
        if needs_triton(config_at_hand(spec.settings) or {}, spec.dtype):
            flags.append("--attention-backend=triton")
        if settings.offloads:
            # SGLang's prefill graphs refuse to start where graphs can be released.
            flags += ["--enable-memory-saver", "--disable-prefill-cuda-graph"]
            if spec.backs_up_weights:
                flags.append("--enable-weights-cpu-backup")
    return flags + list(spec.settings.sglang.args)


def server_environment(spec: ModelSpec, rank_context: RankContext) -> dict[str, str]:
    ranks = range(rank_context.rank, rank_context.rank + spec.tp_size)
    environment = {name: value for name, value in os.environ.items() if name not in NOT_INHERITED}
    # A replica stays on one node, so none of its ports need face the network.
    environment |= {"SGLANG_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    environment.setdefault("NCCL_SOCKET_IFNAME", "lo")  # a network profile's plugin may need its own
    direct = environment.get("no_proxy") or environment.get("NO_PROXY")
    environment["no_proxy"] = f"{direct},127.0.0.1" if direct else "127.0.0.1"  # it warms up by calling itself
    if rank_context.device == "cuda":
        if rank_context.device_ids:
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(rank_context.device_ids[ranks.start : ranks.stop])
        if rank_context.settings.offloads:
            environment["SGLANG_MEMORY_SAVER_CUDA_GRAPH"] = "1"  # or releasing the tag `cuda_graph` frees nothing
        # The library that SGLang preloads needs libcudart before torch has loaded it, and has no path of its own.
        folders = [environment.get("LD_LIBRARY_PATH"), *cuda_runtime_folders(spec.settings)]
        environment["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, folders))
        return environment
    cores = sorted(os.sched_getaffinity(0))
    share = max(len(cores) // rank_context.world_size, 1)
    shares = [[cores[(rank * share + offset) % len(cores)] for offset in range(share)] for rank in ranks]
    return environment | {
        "SGLANG_USE_CPU_ENGINE": "1",
        "SGLANG_CPU_OMP_THREADS_BIND": "|".join(",".join(map(str, own)) for own in shares),
        "TORCHDYNAMO_DISABLE": "1",
        "CUDA_VISIBLE_DEVICES": "",
    }
