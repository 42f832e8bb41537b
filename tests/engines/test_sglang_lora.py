"""A server that keeps its base and is sent only adapters. peft says what it must compute with them."""

from contextlib import closing
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file

from conf.load import load_config
from conf.schema import Config, ModelConfig
from conf.schema.optimizer import LoraConfig
from conf.schema.sglang import SglangConfig
from flows.plan.hardware import plan_for
from flows.plan.render import as_text
from stages.backends.sglang import handoff
from stages.backends.sglang.engine import SglangEngine
from stages.engines.base import ModelSpec, NotResident, RankContext, StaleWeights
from stages.engines.settings import EngineSettings
from tests.engines.support import save_model
from tests.engines.test_sglang import PYTHON, buckets, gap, generate, model, needs_sglang

EVERY_LAYER = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
# No stack is whole, and one target is in a single layer.
SOME = LoraConfig(rank=3, alpha=4.5, targets=["k_proj", "mlp.up_proj", "layers.1.self_attn.o_proj", "down_proj"])
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
ON_SGLANG = ["models.policy.engine=sglang", "models.ppo_policy.lora.rank=4", "workflow=grpo"]


def start(scratch, lora, path="random:llama", tp=1, rank=0):
    settings = ModelConfig(path=str(path), tensor_model_parallel_size=tp, sglang=SglangConfig(PYTHON))
    spec = ModelSpec("policy", settings, "sglang", source="ppo_policy", adapters=lora)
    return SglangEngine(spec, RankContext(EngineSettings.of(Config()), Path(scratch), rank=rank, world_size=tp))


def adapted(seed, lora=SOME, path="random:llama", targets=None):
    """peft's model with random adapters, and those under the names that a trainer gives them."""
    network = model(path=str(path))
    torch.manual_seed(seed)
    options = {"lora_alpha": lora.alpha or 2 * lora.rank, "target_modules": targets or lora.targets}
    peft.inject_adapter_in_model(peft.LoraConfig(r=lora.rank, init_lora_weights=False, **options), network)
    return network.requires_grad_(False), peft.get_peft_model_state_dict(network)


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with closing(start(tmp_path_factory.mktemp("sglang"), SOME, tp=2)) as engine:
        yield engine


@needs_sglang
@pytest.mark.slow
class TestOneServer:
    def test_each_sync_replaces_the_adapters_and_leaves_no_cache_of_the_last(self, shared):
        for version in (1, 2):
            network, tensors = adapted(version)
            assert gap(shared, network) > 1e-2
            shared.receive_weights(buckets(tensors), version)
            assert generate(shared).cached_tokens == 0
            assert gap(shared, network) < 1e-5
        assert generate(shared).version == 2

    def test_the_files_of_the_loaded_adapters_stay_for_a_slower_rank_and_no_others(self, shared):
        for version in (1, 2):
            tensors = adapted(version)[1]
            shared.receive_weights(buckets(tensors), version)
            (file,) = shared.server.folder.rglob("*.safetensors")
            stored = load_file(file)
            assert all(torch.equal(stored[name], tensor) for name, tensor in tensors.items())

    def test_after_an_offload_it_needs_no_sync(self, shared):
        network, tensors = adapted(3)
        shared.offload(["kv_cache"])
        shared.receive_weights(buckets(tensors), 3)
        shared.offload(["weights"])
        shared.onload(["weights", "kv_cache"])
        assert gap(shared, network) < 1e-5

    def test_adapters_that_were_set_aside_come_back(self, shared, tmp_path):
        (own, own_tensors), (newer, newer_tensors) = adapted(4), adapted(5)
        shared.receive_weights(buckets(own_tensors), 4)
        shared.set_aside(tmp_path)
        shared.receive_weights(buckets(newer_tensors), 5)
        assert gap(shared, newer) < 1e-5
        shared.put_back(tmp_path, 4)
        assert gap(shared, own) < 1e-5
        assert generate(shared).version == 4

    @pytest.mark.parametrize(
        ("tensor", "cause"), [(None, "missing"), (torch.ones(3, 5), "shape"), (torch.full([3, 64], torch.nan), "NaN")]
    )
    def test_wrong_adapters_raise_and_stop_generation(self, shared, tensor, cause):
        tensors = adapted(6)[1] | {"model.layers.0.self_attn.k_proj.lora_A.weight": tensor}
        with pytest.raises(StaleWeights, match=cause):
            shared.receive_weights(buckets({name: own for name, own in tensors.items() if own is not None}), 6)
        with pytest.raises(NotResident):
            generate(shared)

    def test_an_adapter_that_sglang_skips_in_silence_is_noticed(self, shared, monkeypatch):
        write = handoff.write_tensors

        def misname(bucket, file):
            write([(name.replace("layers.1.mlp.down", "blocks.1.mlp.down"), tensor) for name, tensor in bucket], file)

        monkeypatch.setattr(handoff, "write_tensors", misname)
        shared.receive_weights(buckets(adapted(7)[1]), 7)
        with pytest.raises(StaleWeights, match=r"not as they were sent.*layers\.1\.mlp\.down_proj"):
            generate(shared)

    def test_the_other_ranks_of_a_replica_only_drain(self, tmp_path):
        follower, stream = start(tmp_path, SOME, tp=2, rank=1), buckets(adapted(1)[1])
        follower.receive_weights(stream, 4)
        assert (next(stream, None), generate(follower, []).version) == (None, 4)


@needs_sglang
@pytest.mark.long
@pytest.mark.parametrize("family", ["mistral", "qwen2", "qwen3", "qwen3_moe"])
def test_each_family_takes_the_default_targets(tmp_path, family):
    """Where the family allows it, the heads are wider than the model."""
    shape = {"initializer_range": 0.1} | ({} if family == "qwen2" else {"head_dim": 16})
    path = save_model(tmp_path / "model", family, **shape, **(EXPERTS if family == "qwen3_moe" else {}))
    lora = LoraConfig(rank=4)
    network, tensors = adapted(1, lora, path, EVERY_LAYER[:4] if family == "qwen3_moe" else EVERY_LAYER)
    with closing(start(tmp_path, lora, path)) as engine:
        assert gap(engine, model(path=str(path))) < 1e-5
        engine.receive_weights(buckets(tensors), 1)
        assert gap(engine, network) < 1e-5


def test_the_plan_sends_adapters_and_no_sync_after_an_onload():
    def syncs(*overrides):
        plan = plan_for(load_config(["+experiment=tiny", *ON_SGLANG, *overrides]))
        spec = plan.models["policy"].spec
        assert not spec.why_merged
        return spec.discards_weights, plan.estimate.peaks["train"]["sync.policy"].moved

    _, tensors = adapted(1, LoraConfig(rank=4), targets=EVERY_LAYER)
    assert syncs() == (False, sum(tensor.nbytes for tensor in tensors.values()))
    assert syncs("models.ppo_policy.lora.sync=merged") == (True, sum(weight.nbytes for weight in model().parameters()))


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (["models.policy.path=random:gpt2"], "a gpt2 model"),
        (["models.ppo_policy.path=random:qwen2"], "another base"),
        (["models.policy.sglang.args=['--quantization=fp8']"], "--quantization"),
        (["models.policy.num_gpu=4", "models.policy.tensor_model_parallel_size=4"], "SGLang pads its layers"),
        (["models.policy.path={folder}"], "adapts only k_proj, o_proj, q_proj, v_proj"),
    ],
)
def test_where_sglang_cannot_serve_them_the_plan_merges_them_and_says_why(tmp_path, overrides, cause):
    folder = save_model(tmp_path, "qwen3_moe", mlp_only_layers=[0], **EXPERTS)
    plan = plan_for(load_config(["+experiment=tiny", *ON_SGLANG, *(one.format(folder=folder) for one in overrides)]))
    assert plan.models["policy"].spec.adapters is None
    assert cause in as_text(plan)
