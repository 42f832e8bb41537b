import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from conf.errors import Refusal
from stages.model_files.folders import model_folder
from tests.engines.support import assert_close, make, sample_batch, saved, state_of, train, weights_of
from tests.models.tiny import save_tiny

pytestmark = pytest.mark.usefixtures("alone")


@pytest.mark.parametrize("name", ["random:gpt2", "random:llama"])
def test_adapters_are_merged_on_sync_and_on_export(tmp_path, name):
    path, batch = model_folder(name), sample_batch()
    trainer, receiver = make("trainer", path, lora={"rank": 2, "alpha": 6, "export": "adapter"}), make("frozen", path)
    reference, base = make("frozen", path, shared=trainer), receiver.logprobs(batch, 1.0)
    for seed in range(2):
        assert train(trainer, seed).grad_norm > 0
        assert_close(reference.logprobs(batch, 1.0), base)
    assert_close(weights_of(reference), weights_of(receiver), 0)
    trained = trainer.logprobs(batch, 1.0)
    assert abs(trained.values - base.values).max() > 0.01
    receiver.receive_weights(trainer.weight_buckets(), 1)
    assert_close(receiver.logprobs(batch, 1.0), trained)

    trainer.export(tmp_path)
    assert_close(make("frozen", tmp_path).logprobs(batch, 1.0), trained)
    merged = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(path), tmp_path).merge_and_unload()
    assert_close({name: parameter.data for name, parameter in merged.named_parameters()}, weights_of(trainer))


def test_a_checkpoint_holds_only_what_is_trained():
    first, second = (make("trainer", head="value", lora={"rank": 2, "targets": ["q_proj"]}) for _ in "ab")
    train(first)
    adapters = [f"model.layers.{layer}.self_attn.q_proj.lora_{side}.weight" for layer in (0, 1) for side in "AB"]
    assert {key.partition("/")[2] for key in state_of(first)} == {*adapters, "score.weight"}
    second.restore(saved(first))
    assert train(first, 1) == train(second, 1)
    assert all(map(torch.equal, weights_of(first).values(), weights_of(second).values()))


def test_a_misspelt_target_is_refused():
    with pytest.raises(Refusal, match="Did you mean 'q_proj'"):
        make("trainer", lora={"rank": 2, "targets": ["qproj"]})


@pytest.mark.parametrize(("kind", "target"), [("qwen2_moe", "up_proj"), ("qwen3_moe", "down_proj"), ("mixtral", "w1")])
def test_a_target_that_names_routed_experts_is_refused_since_they_would_stay_frozen(tmp_path, kind, target):
    save_tiny(tmp_path, kind)
    with pytest.raises(Refusal, match=f"'{target}' names a layer of the routed experts"):
        make("trainer", tmp_path, lora={"rank": 2, "targets": ["q_proj", target]})


def test_a_shared_expert_can_be_named_alone(tmp_path):
    save_tiny(tmp_path, "qwen2_moe")
    trainer = make("trainer", tmp_path, lora={"rank": 2, "targets": ["shared_expert.up_proj"]})
    trained = [name for name, parameter in trainer.network.named_parameters() if parameter.requires_grad]
    assert trained
    assert all(".shared_expert.up_proj." in name for name in trained)
