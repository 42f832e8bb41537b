"""Images on the real SGLang server, and the plan's choice of an engine for them."""

import json
from contextlib import closing

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from conf.errors import Refusal
from conf.schema import Config, DataConfig, ModelConfig, RuntimeConfig, SamplingConfig
from conf.schema.data import RowLengths
from conf.schema.sglang import SglangConfig
from flows.launch.prepare import prepare
from flows.plan.compiler.models import _choose_engine
from flows.plan.types import Hardware
from stages.backends.sglang.engine import SglangEngine
from stages.backends.sglang.support import PROVEN_WITH_IMAGES
from stages.engines.base import ModelSpec, RankContext
from stages.engines.inputs import ModelInput
from stages.engines.requests import Request
from stages.engines.settings import EngineSettings
from tests.engines.test_sglang import PYTHON, buckets, needs_sglang
from tests.images.engines import DIALOGUES, as_rota_has
from tests.images.rollouts import CODE
from tests.images.test_rollouts import turns_of
from tests.images.test_workflows import exported, settings
from tests.images.tiny import save_vlm, their_inputs, vlm
from tests.models.tiny import load_whole
from tests.support.in_process import run_config

pytestmark = pytest.mark.usefixtures("alone")
SIZES = {"min_pixels": 2048, "max_pixels": 4096}
ON_SGLANG = ["models.policy.engine=sglang", f"models.policy.sglang.python={PYTHON}"]


@needs_sglang
@pytest.mark.slow
def test_grpo_agrees_with_the_server_while_the_tower_trains(tmp_path):
    """The second episode has the first one's images, whose embeddings the server has cached."""
    more = [f"rollout.environment={CODE}:Frames", "models.ppo_policy.train_vision=true", "runtime.offload=always"]
    more += ["runtime.sample_per_episode=16", *(f"+data.processor_args.{name}={size}" for name, size in SIZES.items())]
    metrics = run_config(turns_of(tmp_path, model_of("qwen3_vl", tmp_path / "model"), *ON_SGLANG, *more)).metrics.read()
    assert [(one["turns"], one["logprob_gap"] < 1e-3) for one in metrics] == [(3, True)] * 2


def model_of(family, folder):
    """The tiny model, with what SGLang needs of a published one."""
    if family.startswith("qwen3"):
        rope = json.loads((vlm(family) / "config.json").read_text())["text_config"]["rope_parameters"]
        tower = {"depth": 3, "deepstack_visual_indexes": [0, 1, 2]}  # with experts, SGLang takes three for granted
        sizes = {"moe_intermediate_size": 64, "num_hidden_layers": 4, "tower": tower} if family.endswith("moe") else {}
        save_vlm(folder, family, rope_parameters=rope | {"mrope_interleaved": True}, **sizes)
        tensors = load_file(file := folder / "model.safetensors")
        tensors |= {name: tensor.mT.contiguous() for name, tensor in tensors.items() if ".experts." in name}
        save_file(tensors, file, {"format": "pt"})  # Qwen's files hold the experts transposed
        return folder
    if family == "qwen2_vl":
        return save_vlm(folder, family, tower={"in_chans": 3})
    if family != "qwen2_5_vl":
        return vlm(family)
    file = save_vlm(folder, family, tower={"patch_size": 14, "window_size": 56}) / "preprocessor_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"patch_size": 14}))
    return folder


def test_the_export_keeps_the_experts_as_sglang_reads_them(tmp_path):
    folder = model_of("qwen3_vl_moe", tmp_path / "model")
    directory = run_config(settings(tmp_path, "sft", folder, "models.policy.optimizer.lr=1e-9", response="red"))
    torch.testing.assert_close(exported(directory), load_file(folder / "model.safetensors"))


def their_gap(model, inputs, begun, completion):
    """transformers takes each placeholder for an image, so the response's embeddings are put in behind its back."""
    response = torch.tensor([*begun, *completion.ids.tolist()])
    table, length = model.get_input_embeddings(), inputs["input_ids"].shape[1]
    inputs = inputs | {"input_ids": torch.cat([inputs["input_ids"], torch.zeros_like(response)[None]], 1)}
    for name, fill in (("attention_mask", 1), ("mm_token_type_ids", 0)):
        inputs[name] = torch.cat([inputs[name], torch.full_like(response, fill)[None]], 1)

    def with_the_response(_layer, _args, output):
        return torch.cat([output[:, :length], table.weight[response][None]], 1)

    model.model.rope_deltas = None
    with table.register_forward_hook(with_the_response):
        logprobs = model(**inputs).logits[0, length - 1 : -1].log_softmax(-1).gather(1, response[:, None])[:, 0]
    return np.abs(logprobs[len(begun) :].numpy() - completion.logprobs).max()


@needs_sglang
@pytest.mark.long
@pytest.mark.parametrize("family", PROVEN_WITH_IMAGES)
def test_the_server_gives_the_logprobs_of_transformers_also_after_stray_placeholders(family, tmp_path):
    folder = model_of(family, tmp_path / "model")
    model = load_whole(folder).requires_grad_(False)
    config = Config(runtime=RuntimeConfig(output_dir=str(tmp_path)), data=DataConfig(processor_args=SIZES))
    served = ModelConfig(str(folder), sglang=SglangConfig(PYTHON))
    spec = ModelSpec("policy", served, "sglang", source="ppo_policy", sees_images=True)
    with closing(SglangEngine(spec, RankContext(EngineSettings.of(config), tmp_path / "scratch"))) as engine:
        prompts = engine.chat.encode_prompts([as_rota_has(messages, tmp_path) for messages in DIALOGUES])
        strays = engine.chat.ids("<|vision_start|><|image_pad|><|vision_end|><|video_pad|><image>")
        for version, begun in enumerate([[], strays], 1):
            requests = [Request(ModelInput.of(ids, begun), 4, 0, SamplingConfig()) for ids in prompts]
            for messages, completion in zip(DIALOGUES, engine.complete(requests), strict=True):
                assert their_gap(model, their_inputs(folder, messages, **SIZES), begun, completion) < 1e-4
            for weight in model.parameters():
                weight += 0.05 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(version))
            engine.receive_weights(buckets(model), version)


@pytest.mark.parametrize(
    ("family", "engine", "kind", "reason"),
    [
        ("qwen3_vl", "auto", "sglang", "taken to be installed"),
        ("qwen3_5", "auto", "sampler", "has not been tried"),
        ("qwen3_5", "sglang", "sglang", "is set to sglang"),
        ("qwen2_5_vl", "auto", "sampler", "patches of 8 pixels"),
        ("qwen3_vl_moe", "auto", "sampler", "lacks `mrope_interleaved`"),
        ("gemma3", "auto", "sampler", "this is a gemma3 model"),
    ],
)
def test_auto_gives_images_to_sglang_only_where_that_is_proven(family, engine, kind, reason, tmp_path):
    described = json.loads((vlm(family) / "config.json").read_text())
    described["text_config"]["head_dim"] = 64
    if family != "qwen3_vl_moe":
        described["text_config"]["rope_parameters"]["mrope_interleaved"] = True
    (tmp_path / "config.json").write_text(json.dumps(described))
    config, model = Config(row_lengths=RowLengths(image_tokens=4)), ModelConfig(str(tmp_path), engine=engine)
    chosen = _choose_engine("policy", model, [], config, Hardware("cuda"))
    assert (chosen[0], reason in chosen[1]) == (kind, True)


@pytest.mark.parametrize(
    ("family", "more", "message"),
    [
        ("idefics3", [], "engine=sglang cannot serve 'policy': the run may have images"),
        ("qwen3_vl", ["models.policy.sglang.args=[--image-processor-backend,torchvision]"], "other pixels"),
    ],
)
@needs_sglang
def test_a_server_that_would_not_see_the_images_is_refused_before_launch(family, more, message, tmp_path):
    with pytest.raises(Refusal, match=message):
        run_config(settings(tmp_path, "grpo", model_of(family, tmp_path / "model"), *ON_SGLANG, *more))
    assert not (tmp_path / "run").exists()


@needs_sglang
def test_a_server_that_takes_no_images_serves_rollouts_that_are_said_to_have_none(tmp_path):
    more = [f"rollout.environment={CODE}:Frames", "runtime.data_path=builtin:tiny_train", *ON_SGLANG]
    with pytest.raises(Refusal, match=r"set models\.policy\.see_images=false"):
        run_config(turns_of(tmp_path, vlm("gemma3"), *more))
    with prepare(turns_of(tmp_path, vlm("gemma3"), *more, "models.policy.see_images=false")) as run:
        assert (run.plan.models["policy"].spec.kind, run.config.has_images) == ("sglang", False)
