"""Every stored tensor is used, harmless or refused, and the export is the inverse of the load."""

import json
import stat

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from conf.errors import Refusal
from stages.backends.sglang.handoff import Handoff
from stages.batch import Batch
from stages.model_files.metadata import read_json
from stages.models.checks import check_architectures
from tests.chat.support import PLAIN, say, tokenizer_for
from tests.engines.support import assert_close, batch_of, make, spec_of, train
from tests.models.sweep import PROMPTS, RESPONSES, TOLERANCE, logprobs_by_transformers, tensor_names
from tests.models.tiny import save_tiny

pytestmark = pytest.mark.usefixtures("alone")


def assert_same_logprobs(folder, model):
    found = make("frozen", folder).logprobs(batch_of(PROMPTS, RESPONSES), 1.0)
    assert_close(found, logprobs_by_transformers(model, PROMPTS, RESPONSES), TOLERANCE)


def edit_tensors(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors", {"format": "pt"})


def edit_config(folder, **changes):
    config = read_json(folder / "config.json") | changes
    (folder / "config.json").write_text(json.dumps({key: value for key, value in config.items() if value is not None}))


def in_fp8(tensors):
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        tiles = tensors[name].unflatten(1, (-1, 16)).unflatten(0, (-1, 16))
        tensors[f"{name}_scale_inv"] = scales = tiles.abs().amax((1, 3)) / 448
        tensors[name] = (tiles / scales[:, None, :, None]).flatten(2).flatten(0, 1).to(torch.float8_e4m3fn)
    return tensors


@pytest.mark.parametrize("kind", ["qwen3", "qwen3_moe"])
def test_fp8_is_dequantised_as_transformers_does(tmp_path, kind):
    folder = tmp_path / "model"
    save_tiny(folder, kind)
    names = tensor_names(folder)
    edit_tensors(folder, in_fp8)
    with pytest.raises(Refusal, match=r"quantised, as torch\.float8_e4m3fn"):
        make("frozen", folder)
    edit_config(
        folder,
        quantization_config={"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [16, 16]},
    )
    assert_same_logprobs(folder, AutoModelForCausalLM.from_pretrained(folder).float())
    make("trainer", folder).export(tmp_path / "export")
    assert tensor_names(tmp_path / "export") == names
    assert "quantization_config" not in read_json(tmp_path / "export" / "config.json")


@pytest.mark.parametrize("method", ["gptq", "awq", "compressed-tensors"])
def test_what_cannot_be_dequantised_here_is_refused(tmp_path, method):
    save_tiny(tmp_path)
    edit_config(tmp_path, quantization_config={"quant_method": method})
    with pytest.raises(Refusal, match=method.replace("-", ".")):
        check_architectures([spec_of("trainer", tmp_path)], convert=True)


ADAPTERS = {
    "embedding": {"target_modules": ["q_proj", "embed_tokens"]},
    "head": {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
    "lora on the head": {"target_modules": ["lm_head"]},
    "pissa": {"target_modules": ["q_proj", "v_proj"], "init_lora_weights": "pissa"},
    "dora with ranks": {"target_modules": ["q_proj", "v_proj"], "use_dora": True, "rank_pattern": {"v_proj": 4}},
    "tokens": {"target_modules": ["q_proj"], "trainable_token_indices": list(range(4, 200))},
}


def save_adapter(tmp_path, config, tied=True, vocabulary=None):
    base = save_tiny(tmp_path / "base", tie_word_embeddings=tied)
    base.resize_token_embeddings(vocabulary, mean_resizing=False)
    adapted = peft.get_peft_model(base, config).eval()
    with torch.no_grad():
        for weight in (weight for weight in adapted.parameters() if weight.requires_grad):
            weight.add_(torch.randn_like(weight) * 0.2)
    adapted.save_pretrained(tmp_path / "adapter")
    return adapted


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ADAPTERS)
def test_an_adapter_gives_what_peft_gives(tmp_path, name):
    adapted = save_adapter(tmp_path, peft.LoraConfig(r=2, task_type="CAUSAL_LM", **ADAPTERS[name]))
    assert_same_logprobs(tmp_path / "adapter", adapted)


@pytest.mark.filterwarnings("ignore")
def test_an_adapter_may_have_added_tokens_or_lie_beside_its_base(tmp_path):
    adapted = save_adapter(tmp_path, peft.LoraConfig(r=2, task_type="CAUSAL_LM"), tied=False, vocabulary=264)
    assert_same_logprobs(tmp_path / "adapter", adapted)
    adapted.save_pretrained(tmp_path / "base")
    assert_same_logprobs(tmp_path / "base", adapted)


@pytest.mark.filterwarnings("ignore")
def test_an_adapter_that_cannot_be_merged_is_refused(tmp_path):
    save_adapter(tmp_path, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    with pytest.raises(Refusal, match="peft"):
        make("frozen", tmp_path / "adapter")
    save_adapter(tmp_path, peft.LoraConfig(r=2, task_type="CAUSAL_LM"))
    file = tmp_path / "adapter" / "adapter_model.safetensors"
    save_file(
        load_file(file) | {"base_model.model.model.layers.9.self_attn.q_proj.lora_A.weight": torch.ones(2, 32)}, file
    )
    with pytest.raises(Refusal, match=r"does not use the tensor .*layers\.9"):
        make("frozen", tmp_path / "adapter")


@pytest.mark.parametrize("name", ["model.layers.0.self_attn.q_proj.bias", "model.layers.4.mlp.up_proj.weight"])
def test_a_tensor_that_would_not_be_used_is_refused_before_launch(tmp_path, name):
    save_tiny(tmp_path)
    edit_tensors(tmp_path, lambda tensors: tensors | {name: torch.ones(32)})
    with pytest.raises(Refusal, match=f"holds the tensor '{name}'"):
        check_architectures([spec_of("trainer", tmp_path)], convert=False)


def test_a_stored_head_outweighs_a_configuration_that_ties_it(tmp_path):
    save_tiny(tmp_path, tie_word_embeddings=False)
    edit_config(tmp_path, tie_word_embeddings=True)
    assert_same_logprobs(tmp_path, AutoModelForCausalLM.from_pretrained(tmp_path))


def test_a_tokenizer_larger_than_the_embedding_is_refused(tmp_path):
    save_tiny(tmp_path, vocab_size=200)
    with pytest.raises(Refusal, match="ids up to 259, and an embedding table of 200 rows"):
        check_architectures([spec_of("sampler", tmp_path)], convert=False)


def test_pickled_weights_load(tmp_path):
    model = save_tiny(tmp_path, tie_word_embeddings=True)
    (tmp_path / "model.safetensors").unlink()
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    assert_same_logprobs(tmp_path, model)


def test_the_export_has_the_stored_names_the_side_files_and_their_mode(tmp_path):
    folder, export = tmp_path / "model", tmp_path / "export"
    save_tiny(folder, "gpt2")
    extras = {"h.0.attn.bias": torch.ones(1, 1, 4, 4), "mtp.fc.weight": torch.ones(3)}
    edit_tensors(
        folder, lambda tensors: {name.removeprefix("transformer."): one for name, one in tensors.items()} | extras
    )
    for name in ("preprocessor_config.json", "LICENSE", "trainer_state.json"):
        (folder / name).write_text("{}")
    trainer = make("trainer", folder)
    train(trainer)
    trainer.export(export)
    assert tensor_names(export) == tensor_names(folder)
    assert {file.name for file in folder.iterdir()} - {file.name for file in export.iterdir()} == {"trainer_state.json"}
    assert len({stat.S_IMODE(file.stat().st_mode) for file in export.iterdir()}) == 1


@pytest.mark.parametrize("has_generation_config", [True, False])
def test_the_sampler_and_the_export_stop_where_the_template_ends_a_turn(tmp_path, has_generation_config):
    tokenizer, folder = tokenizer_for(PLAIN), tmp_path / "model"
    save_tiny(folder, tokenizer=tokenizer, vocab_size=len(tokenizer))
    if not has_generation_config:
        (folder / "generation_config.json").unlink()
    stops = tokenizer.convert_tokens_to_ids(["</s>", "<|done|>"])
    assert make("sampler", folder).chat.stop_ids == stops
    make("trainer", folder).export(tmp_path / "export")
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "export").generation_config.eos_token_id == stops


CHATS = Batch({"prompt": ([say("user", "Why rain?")], [say("user", "Hi")]), "response": ("Clouds.", "Hello there")})


def save_judge(folder, **changes):
    """Gives transformers' logits for the chats."""
    tokenizer = tokenizer_for(PLAIN, eos="<|done|>")
    pad = tokenizer.eos_token_id if changes.pop("pads_with_eos", False) else 0
    model = save_tiny(
        folder,
        "llama",
        AutoModelForSequenceClassification,
        tokenizer,
        vocab_size=len(tokenizer),
        pad_token_id=pad,
        **changes,
    )
    dialogues = [
        [*prompt, say("assistant", text)] for prompt, text in zip(CHATS["prompt"], CHATS["response"], strict=True)
    ]
    with torch.no_grad():
        return np.concatenate(
            [model(**tokenizer.apply_chat_template(one, return_tensors="pt")).logits for one in dialogues]
        )


@pytest.mark.parametrize("pads_with_eos", [False, True])
def test_a_reward_is_read_where_transformers_reads_it(tmp_path, pads_with_eos):
    expected = save_judge(tmp_path, num_labels=1, pads_with_eos=pads_with_eos)
    assert_close(make("frozen", tmp_path, "score").scores(CHATS), expected[:, 0], TOLERANCE)


@pytest.mark.parametrize("head", ["score", "value_head"])
def test_openrlhfs_reward_models_score(tmp_path, head):
    expected = save_judge(tmp_path, num_labels=1)
    edit_config(tmp_path, id2label=None, label2id=None, value_head_prefix=head, architectures=["RewardModel"])
    edit_tensors(tmp_path, lambda tensors: {name.replace("score.", f"{head}."): one for name, one in tensors.items()})
    assert_close(make("frozen", tmp_path, "score").scores(CHATS), expected[:, 0], TOLERANCE)


def test_a_reward_model_reads_all_that_it_has_positions_for(tmp_path):
    expected = save_judge(tmp_path, num_labels=1, is_causal=False)
    stored = read_json(tmp_path / "tokenizer_config.json")
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(stored | {"model_max_length": 8}))
    assert_close(make("frozen", tmp_path, "score").scores(CHATS), expected[:, 0], TOLERANCE)


def test_an_output_that_excludes_no_other_is_its_own_reward(tmp_path):
    expected = save_judge(tmp_path, num_labels=3, problem_type="multi_label_classification")
    assert_close(make("frozen", tmp_path, "score", label="LABEL_1").scores(CHATS), expected[:, 1], TOLERANCE)


def test_a_reward_head_with_a_bias_that_would_be_dropped_is_refused(tmp_path):
    save_judge(tmp_path, num_labels=1)
    edit_tensors(tmp_path, lambda tensors: tensors | {"score.bias": torch.ones(1)})
    with pytest.raises(Refusal, match=r"'score\.bias'"):
        make("frozen", tmp_path, "score")


def test_a_reward_model_from_an_earlier_run_is_still_read_at_its_last_end_token(tmp_path):
    expected = save_judge(tmp_path, num_labels=1)
    edit_config(tmp_path, pad_token_id=tokenizer_for(PLAIN).convert_tokens_to_ids("<|done|>"))
    (tmp_path / "scoring.json").write_text('{"at_eos": true}')
    assert_close(make("frozen", tmp_path, "score").scores(CHATS), expected[:, 0], TOLERANCE)


OWN_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class OwnConfig(LlamaConfig):
    model_type = "rota_own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_a_models_own_code_runs_only_when_it_is_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder, export = tmp_path / "model", tmp_path / "export"
    model = save_tiny(folder)
    (folder / "own.py").write_text(OWN_CODE)
    edit_config(
        folder, model_type="rota_own", auto_map={"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    )
    with pytest.raises(Refusal, match=r"models\.trainer\.trust_remote_code=true"):
        make("trainer", folder)
    trainer = make("trainer", folder, trust_remote_code=True)
    assert_close(
        trainer.logprobs(batch_of(PROMPTS, RESPONSES), 1.0),
        logprobs_by_transformers(model, PROMPTS, RESPONSES),
        TOLERANCE,
    )
    trainer.export(export)
    assert type(AutoModelForCausalLM.from_pretrained(export, trust_remote_code=True)).__name__ == "OwnModel"


@pytest.mark.parametrize("kind", ["deepseek_v3", "qwen3_5"])
def test_sglang_is_sent_the_tensors_as_its_files_have_them(tmp_path, monkeypatch, kind):
    """SGLang has no kernels for these on a CPU, so only what is sent is looked at."""
    save_tiny(tmp_path, kind)
    trainer, sent = make("trainer", tmp_path), {}
    handoff = Handoff(spec_of("sglang", tmp_path), trainer.rank_context, tmp_path, server=None)
    monkeypatch.setattr(handoff, "_send_all", lambda tensors, _: sent.update(tensors))
    handoff.send(trainer.weight_buckets())
    assert_close(sent, load_file(tmp_path / "model.safetensors"), 0)
