"""Mixtures of experts on the real server: their syncs, expert parallelism, and the routing that it reports."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from conf.errors import Refusal
from conf.load import load_config
from conf.schema import Config, ModelConfig
from conf.schema.sglang import SglangConfig
from flows.plan.compiler.compile import stage_graphs
from flows.plan.compiler.models import resolve_models
from flows.plan.types import Hardware
from stages.backends.sglang.engine import SglangEngine
from stages.backends.sglang.handoff import loaded_with
from stages.engines.base import ModelSpec, RankContext, StaleWeights
from stages.engines.settings import EngineSettings
from stages.model_files.tensors import in_buckets
from stages.models.capabilities import expert_modules
from tests.engines.support import make, save_model, train
from tests.engines.test_sglang import PROMPTS, PYTHON, SAMPLING, gap, generate, model, needs_sglang
from tests.engines.test_sglang import start as start_server
from tests.models.tiny import save_tiny
from tests.stages.helpers import ragged

SHAPE = {"num_experts_per_tok": 2, "num_hidden_layers": 3, "head_dim": 8, "initializer_range": 0.2}
FAMILIES = {
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 32},
    "mixtral": {"num_local_experts": 4},
    "glm4_moe": {"n_routed_experts": 4, "moe_intermediate_size": 32, "first_k_dense_replace": 1},  # a dense layer
}


def start(folder, family, tp=1):
    path, config = str(save_model(folder / "model", family, **SHAPE, **FAMILIES[family])), Config()
    config.algorithm.replay_routing = True
    sizes = {"tensor_model_parallel_size": tp}
    spec = ModelSpec("policy", ModelConfig(path, sglang=SglangConfig(PYTHON), **sizes), "sglang", source="ppo_policy")
    return SglangEngine(spec, RankContext(EngineSettings.of(config), Path(folder), world_size=tp))


def synced_from_a_trainer(engine, folder):
    """Gives transformers' model of the trainer's export."""
    trainer = make("trainer", engine.spec.settings.path, optimizer={"lr": 0.05})
    train(trainer)
    trainer.export(folder)
    trained = model(path=str(folder))
    assert gap(engine, trained) > 1e-2
    engine.receive_weights(trainer.weight_buckets(), 1)
    return trained


def routing_of(network, tokens):
    """[tokens, layers that have experts, experts per token], by transformers, each token's in rising order."""
    chosen = []
    modules = expert_modules(network).values()
    hooks = [module.register_forward_pre_hook(lambda _, inputs: chosen.append(inputs[1])) for module in modules]
    network(torch.tensor([tokens]))
    for hook in hooks:
        hook.remove()
    return np.sort(torch.stack(chosen, 1).numpy())


def assert_routed_as(network, generated):
    assert generated.experts.values.dtype == np.int16
    for prompt, response, experts in zip(PROMPTS, generated.response_ids.tolist(), generated.experts, strict=True):
        np.testing.assert_array_equal(np.sort(experts), routing_of(network, prompt + response[:-1]))


@needs_sglang
@pytest.mark.long
@pytest.mark.usefixtures("alone")
@pytest.mark.parametrize(("family", "tp"), [("qwen3_moe", 2), ("mixtral", 1), ("glm4_moe", 1)])
def test_it_takes_a_trainers_experts_and_reports_its_routing(tmp_path, family, tp):
    with closing(start(tmp_path, family, tp)) as engine:
        trained = synced_from_a_trainer(engine, tmp_path / "export")
        assert gap(engine, trained) < 1e-4
        again = generate(engine)
        assert again.cached_tokens > 0
        assert_routed_as(trained, again)
        assert len(generate(engine, []).experts) == 0

        sampling = replace(SAMPLING, tokens_per_round=2, ignore_eos=True)
        begun = [[7, 8, 9], [], [4]]
        piece = engine.generate(ragged(PROMPTS, np.int32), np.arange(3), sampling, ragged(begun, np.int32))
        assert piece.experts.lengths.tolist() == [2, len(PROMPTS[1]) + 1, 2]
        for prompt, before, new, experts in zip(
            PROMPTS, begun, piece.response_ids.tolist(), piece.experts, strict=True
        ):
            expected = routing_of(trained, prompt + before + new[:-1])
            np.testing.assert_array_equal(np.sort(experts), expected[-len(experts) :])


@needs_sglang
@pytest.mark.long
@pytest.mark.usefixtures("alone")
def test_projections_that_the_server_fuses_arrive_whatever_the_size_of_a_bucket(tmp_path, monkeypatch):
    """The server checks that every weight was set. It cannot generate, since a CPU lacks its latent attention."""
    rope = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 1.0, "original_max_position_embeddings": 256}
    save_tiny(tmp_path / "model", "deepseek_v3", first_k_dense_replace=9, rope_parameters=rope)  # a CPU needs YaRN
    config = Config()
    config.runtime.bucket_mb = 1e-6
    path = str(tmp_path / "model")
    with closing(start_server(tmp_path, path, args=["--skip-server-warmup"], config=config)) as engine:
        engine.receive_weights(make("trainer", path).weight_buckets(), 1)
        assert engine.version == 1
        monkeypatch.setattr("stages.backends.sglang.handoff.loaded_with", lambda name: name)
        with pytest.raises(StaleWeights, match="fused_qkv_a_proj_with_mqa"):
            engine.receive_weights(make("trainer", path).weight_buckets(), 2)


@pytest.mark.parametrize("bucket_mb", [1e-6, 512])
def test_no_bucket_parts_the_projections_that_deepseeks_loader_fuses(bucket_mb):
    with torch.device("meta"):
        network = transformers.DeepseekV3ForCausalLM(transformers.DeepseekV3Config()).bfloat16()
    buckets = list(in_buckets(network.named_parameters(), bucket_mb, unit_of=loaded_with))
    bucket_of = {name: number for number, bucket in enumerate(buckets) for name, _ in bucket}
    assert list(bucket_of) == list(dict(network.named_parameters()))
    for layer in range(61):
        block = f"model.layers.{layer}.self_attn"
        assert bucket_of[f"{block}.q_a_proj.weight"] == bucket_of[f"{block}.kv_a_proj_with_mqa.weight"]
    assert all(len(bucket) == 1 or sum(tensor.nbytes for _, tensor in bucket) <= 512 * 2**20 for bucket in buckets)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ("sequence_parallel_size:2", "sequence_parallel_size is for trainers"),
        ("sequence_parallel_size:2,engine:sglang", "sequence_parallel_size is for trainers"),
        ("expert_model_parallel_size:2", "expert_model_parallel_size: the built-in sampler"),
        ("expert_model_parallel_size:2,engine:sglang", r"expert_model_parallel_size \(2\) must divide"),
        ("expert_model_parallel_size:2,tensor_model_parallel_size:2,engine:sglang", "on a CPU, SGLang cannot"),
        ("engine:sglang,sglang:{args:[--ep-size,'2']}", "--ep-size, which Rota decides"),
    ],
)
def test_a_generator_is_refused_a_size_that_it_cannot_use(settings, cause):
    config = load_config(["+experiment=tiny", f"models.policy={{num_gpu:2,{settings}}}"])
    with pytest.raises(Refusal, match=cause):
        resolve_models(
            [node.stage for node in stage_graphs(config, Hardware("cpu"))["train"].values()], config, Hardware("cpu")
        )
