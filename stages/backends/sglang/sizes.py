"""How much one replica's server holds at once. Its flags and the planner's estimate both come from here."""

import math
from dataclasses import dataclass

from conf.errors import Refusal
from stages.engines.base import ModelSpec
from stages.engines.workload import Workload

LARGEST_NUCLEUS = 4096  # SGLang reports the set that it drew from only under a top-k, which is this if none is given
FEWEST_REQUESTS = 32  # an evaluation has more rows than a small episode
MOST_REQUESTS = 512  # the largest batch that SGLang itself captures a CUDA graph for
# Flags that would change what the plan has decided, or where the engine finds its server.
OWN_FLAGS = (
    *("--tp", "--tp-size", "--tensor-parallel-size", "--dp", "--dp-size", "--data-parallel-size", "--pp-size"),
    *("--pipeline-parallel-size", "--model", "--model-path", "--host", "--port", "--api-key"),
    *("--ep", "--ep-size", "--expert-parallel-size"),
)


@dataclass(frozen=True)
class ServerSizes:
    requests: int  # how many are decoded together; the others wait in a queue
    tokens: int  # the size of the KV cache, unless `memory_fraction` holds fewer
    memory_fraction: float


def server_sizes(spec: ModelSpec, workload: Workload) -> ServerSizes:
    """Make room for a replica's share of an episode, with every sample at its longest. `sglang.args` overrule this."""
    wanted = min(max(workload.replica_rows, FEWEST_REQUESTS), MOST_REQUESTS)
    if workload.only_evaluates:
        wanted = MOST_REQUESTS
    requests = int(_given(spec, "--max-running-requests") or wanted)
    tokens = int(_given(spec, "--max-total-tokens") or max(requests, 2) * workload.longest_sample)
    return ServerSizes(requests, tokens, _given(spec, "--mem-fraction-static") or spec.settings.sglang.memory_fraction)


def check_flags(spec: ModelSpec) -> None:
    for flag in (argument.partition("=")[0] for argument in spec.settings.sglang.args):
        if flag in OWN_FLAGS:
            raise Refusal(
                f"models.{spec.name}.sglang.args has {flag}, which Rota decides. Leave it out: the model's path, "
                "num_gpu, tensor_model_parallel_size and expert_model_parallel_size say what is served, and on how "
                "many GPUs."
            )


def _given(spec: ModelSpec, flag: str) -> float | None:
    """Return the flag's last value in `sglang.args`. As in SGLang, 8k is 8,000, and 8Ki is 8,192."""
    words = [word for argument in spec.settings.sglang.args for word in argument.split("=", 1)]
    if flag not in words:
        return None
    text = [*words, ""][len(words) - words[::-1].index(flag)]
    units = {"k": 10**3, "M": 10**6, "G": 10**9, "Ki": 2**10, "Mi": 2**20, "Gi": 2**30}
    suffix = next((suffix for suffix in units if text.endswith(suffix)), "")
    try:
        value = float(text.removesuffix(suffix)) * units.get(suffix, 1)
    except ValueError:
        value = math.nan
    if not 0 < value < math.inf:
        raise Refusal(f"models.{spec.name}.sglang.args gives {flag} the value '{text}'. It needs a number above 0.")
    return value
