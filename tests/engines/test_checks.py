import json
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from conf.errors import Refusal
from stages.engines.inputs import ModelInput
from stages.model_files.folders import model_folder
from stages.models.checks import check_model, check_vocabularies
from stages.models.micro_batches import Splitter
from tests.engines.support import save_model, spec_of

TP = {"tensor_model_parallel_size": 2}


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (spec_of("frozen", head="score"), r"'score\.weight' is missing"),
        (spec_of("frozen", "random:reward", "score", label="GOOD"), "has no classes"),
        (spec_of("trainer", tensor_model_parallel_size=3), "divide the 4 attention heads"),
        (spec_of("trainer", tensor_model_parallel_size=4), "divide the 2 key-value heads"),
        (spec_of("trainer", "random:gpt2", **TP), "gpt2 model cannot be split"),
        (spec_of("trainer", zero_stage=3, **TP), "zero_stage=3"),
        (spec_of("trainer", lora={"rank": 1}, **TP), "LoRA"),
        (spec_of("trainer", optimizer={"offload": True}), "zero_stage of 1 to 3"),
        (spec_of("trainer", optimizer={"betas": [0.9]}), "two numbers"),
        (spec_of("frozen", "random:lama"), "Did you mean 'random:llama'"),
    ],
)
def test_refusals(spec, message):
    with pytest.raises(Refusal, match=message):
        check_model(spec)


def test_a_classifier_needs_one_of_its_labels(tmp_path):
    save_model(tmp_path, head="score", id2label={0: "NEGATIVE", 1: "POSITIVE"})
    check_model(spec_of("frozen", tmp_path, "score", label="POSITIVE"))
    for label, message in ((None, "NEGATIVE, POSITIVE"), ("POSITIV", "Did you mean 'POSITIVE'")):
        with pytest.raises(Refusal, match=message):
            check_model(spec_of("frozen", tmp_path, "score", label=label))
    (tmp_path / "model.safetensors").write_text("cut short")
    with pytest.raises(Refusal, match="damaged"):
        check_model(spec_of("frozen", tmp_path, "score", label="POSITIVE"))


def test_a_critic_with_another_vocabulary_is_refused(tmp_path):
    """A model with another vocabulary would misread the policy's token ids."""
    policy, critic = spec_of("sampler"), spec_of("trainer", save_model(tmp_path), "value")
    check_vocabularies([policy, critic])
    stored = json.loads((tmp_path / "tokenizer.json").read_text())
    stored["model"]["vocab"] |= {"a": stored["model"]["vocab"]["b"], "b": stored["model"]["vocab"]["a"]}
    (tmp_path / "tokenizer.json").write_text(json.dumps(stored))
    check_vocabularies([policy, spec_of("frozen", tmp_path, "score")])
    with pytest.raises(Refusal, match=r"models\.trainer .* another vocabulary than models\.sampler"):
        check_vocabularies([policy, critic])


def test_the_checks_import_no_torch(tmp_path):
    code = f"""
import sys
from conf.schema import ModelConfig
from stages.engines import base
from stages.models import checks
for path in ("random:reward", {str(save_model(tmp_path, head="score", num_labels=1))!r}):
    checks.check_model(base.ModelSpec("reward", ModelConfig(path=path), "frozen", "score"))
assert not {{"torch", "transformers"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)


@settings(derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(st.integers(1, 6), st.integers(0, 9)), max_size=30),
    *(st.integers(1, most) for most in (8, 40, 4)),
    st.booleans(),
)
def test_micro_batches_hold_each_row_once_within_the_limits(lengths, max_rows, max_tokens, replicas, packed):
    splitter = Splitter([ModelInput(np.ones(a), np.ones(b)) for a, b in lengths], max_rows, max_tokens, packed)
    micro_batches = [members for share in splitter.split(replicas=replicas) for members in share]
    assert sorted(row for members in micro_batches for row in members) == list(range(len(lengths)))
    assert all(len(m) == 1 or (len(m) <= max_rows and splitter.tokens(m) <= max_tokens) for m in micro_batches)


def test_replicas_are_balanced_by_tokens():
    rows = [ModelInput(np.array([number]), np.ones(length)) for number, length in enumerate([9, 9, 9, 9, 39])]
    assert Splitter(rows, 8, 999, True).split(replicas=2) == [[[4]], [[0, 1, 2, 3]]]


@pytest.mark.parametrize("path", ["random:gpt2", "random:llama", "random:reward"])
def test_a_random_model_is_whole_whichever_rank_builds_it(path, tmp_path, monkeypatch):
    import torch
    from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

    with monkeypatch.context() as patch:
        patch.setattr("tempfile.tempdir", str(tmp_path))
        patch.setattr(torch.distributed, "is_initialized", lambda: True)
        patch.setattr(torch.distributed, "get_rank", lambda *_: 1)
        folder = model_folder(path)
    loader = AutoModelForSequenceClassification if "reward" in path else AutoModelForCausalLM
    assert folder.is_relative_to(tmp_path)
    assert not any(loader.from_pretrained(folder, output_loading_info=True)[1].values())
