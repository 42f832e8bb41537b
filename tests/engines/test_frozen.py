"""Log-probabilities, values and scores, and weights that arrive by sync."""

import json

import numpy as np
import pytest
import torch
from tokenizers import processors
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from conf.errors import Refusal
from stages.batch import Batch
from stages.chat.tokens import Chat
from stages.distributed.transfer import read_buckets, write_buckets
from stages.engines.base import StaleWeights
from stages.model_files.folders import load_tokenizer, model_folder
from stages.models import logprobs, packing
from stages.models.scoring import Scoring, scored_inputs
from tests.engines.support import (
    assert_close,
    batch_of,
    make,
    sample_batch,
    save_model,
    train,
    weights_of,
    with_a_system_message,
)

pytestmark = pytest.mark.usefixtures("alone")
CHAT = [{"role": "user", "content": "Well?"}]
TEXTS = Batch({"prompt": ("The film", "The film", CHAT, "", "A"), "response": (" was fine.", " was", "Yes.", "x", "")})
# Logits of a few units come from sums of about 100 fp32 products, each good to 1.2e-7, added in any order.
FP32_TOLERANCE = 1e-4


def scored_directly(folder, rows):
    model = AutoModelForSequenceClassification.from_pretrained(folder)
    return np.array([model(torch.tensor([ids])).logits[0].tolist() for ids in rows], np.float32)


@pytest.mark.parametrize("fast", [True, False])
def test_a_pad_id_is_a_token_like_any_other(tmp_path, fast):
    """Padding told by its id would mask real tokens where the pad id is also the EOS id."""
    batch, found = batch_of([[5, 0, 6], [9] * 8], [[7, 8, 0], [9] * 5]), []
    for pad in (0, 3):
        path = save_model(tmp_path / str(pad), "gpt2", pad_token_id=pad, eos_token_id=0)
        policy, critic = (make("frozen", path, head, runtime={"fast_paths": fast}) for head in ("lm", "value"))
        critic.network.weights["score.weight"].held.fill_(1.0)[0, ::2] = -1
        found.append([policy.logprobs(batch, 1.0)[0].copy(), critic.values(batch)[0].copy()])
    assert [len(result) for result in found[0]] == [3, 3]
    assert_close(*found)


@pytest.mark.parametrize("fast", [True, False])
def test_a_longer_neighbour_changes_nothing(fast):
    """Padding that shifts positions would make a row's result depend on its neighbours."""
    batch = batch_of([[5, 6], [9] * 9], [[7, 8], [9] * 2], prompt=("ab", "c" * 9), response=("de", "fg"))
    policy, critic, reward = (
        make("frozen", "random:reward", head, runtime={"fast_paths": fast}) for head in ("lm", "value", "score")
    )
    for predict in (lambda rows: policy.logprobs(rows, 1.0), critic.values, reward.scores):
        assert_close(np.array(predict(batch)[0]), np.array(predict(batch.select([0]))[0]))


def test_a_value_is_of_the_state_before_its_token():
    """A reward model's head starts the critic."""
    values = make("trainer", "random:reward", "value").values(batch_of([[5, 6]], [[7, 8]]))
    assert_close(values, scored_directly(model_folder("random:reward"), [[5, 6], [5, 6, 7]])[:, 0])


def test_a_new_head_is_seeded():
    frozen, trainer = (weights_of(make(kind, head="value")) for kind in ("frozen", "trainer"))
    assert_close(frozen, trainer, 0)
    assert not weights_of(make("frozen", head="value", runtime={"seed": 1}))["score.weight"].equal(
        frozen["score.weight"]
    )


@pytest.mark.parametrize("kind", ["llama", "gpt_neox"])
def test_a_reward_model_reads_with_its_own_tokenizer(tmp_path, kind):
    """A model with another vocabulary would misread the policy's token ids."""
    path = save_model(tmp_path, kind, "score", num_labels=1, initializer_range=0.2)
    stored = json.loads((path / "tokenizer.json").read_text())
    stored["model"]["vocab"] = {token: 263 - at if at > 3 else at for token, at in stored["model"]["vocab"].items()}
    (path / "tokenizer.json").write_text(json.dumps(stored))
    rows = Chat(AutoTokenizer.from_pretrained(path)).encode_finished(TEXTS["prompt"], TEXTS["response"])
    assert rows != Chat(load_tokenizer("random:llama")).encode_finished(TEXTS["prompt"], TEXTS["response"])
    reward = make("frozen", path, "score")
    assert_close(reward.scores(TEXTS), scored_directly(path, rows)[:, 0])
    assert reward.scores(TEXTS.select([])).shape == (0,)


@pytest.mark.parametrize("at_eos", [False, True])
def test_there_is_one_bos(at_eos):
    """A template and a tokenizer that each add BOS would give two."""
    tokenizer = load_tokenizer("random:llama")
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.chat_template = "<s>" + tokenizer.chat_template
    batch = Batch({"prompt": ("plain", CHAT, "<s>templated", "long " * 99), "response": ("end",) * 4})
    *fitting, too_long = scored_inputs(Chat(tokenizer), batch, Scoring(at_eos), 64, None)
    assert too_long is None
    for row in fitting:
        ids = [*row.prompt, *row.response]
        assert (ids[0], ids.count(1)) == (1, 1)
        assert len(ids) <= 64
        assert tokenizer.decode(ids, skip_special_tokens=True).endswith("end")


@pytest.mark.parametrize("kind", ["distilbert", "llama"])
def test_a_classifier_gives_its_labels_log_odds(tmp_path, kind):
    classes = {"id2label": {0: "BAD", 1: "GOOD", 2: "ODD"}, "pad_token_id": 0, "initializer_range": 0.3}
    path = save_model(tmp_path, kind, "score", max_position_embeddings=40, **classes)
    rows = Chat(load_tokenizer(str(path))).encode_finished(TEXTS["prompt"], TEXTS["response"])
    good = torch.tensor(scored_directly(path, rows)).double().softmax(-1)[:, 1]
    reward = make("frozen", path, "score", label="GOOD")
    assert_close(reward.scores(TEXTS), good.logit().float().numpy(), FP32_TOLERANCE)
    long = reward.scores(Batch({"prompt": ("a" * 99, "a", "a"), "response": ("yes", "yes", "no" * 50)}))
    assert np.isnan(long).tolist() == [True, False, True], "no part of a sample is cut away"


def test_a_language_model_is_not_a_reward_model(tmp_path):
    """A reward head that is not loaded would give random rewards in silence."""
    for path in ("random:llama", save_model(tmp_path)):
        with pytest.raises(Refusal, match=r"'score\.weight' is missing"):
            make("frozen", path, "score")


@pytest.mark.parametrize("lora", [{}, {"rank": 2}, {"rank": 2, "export": "adapter"}], ids=str)
def test_a_trained_reward_model_scores_the_same_from_text(tmp_path, lora):
    """A reward head that is not loaded would give random rewards in silence."""
    trainer, texts, seen = make("trainer", head="score", lora=lora), TEXTS.select([0, 1, 2, 4]), {}
    train(trainer), train(trainer)
    trainer.export(tmp_path)
    prompts = trainer.chat.encode_prompts(texts["prompt"])
    responses = [[*trainer.chat.tokenizer.encode(text, add_special_tokens=False), 2] for text in texts["response"]]

    def loss(batch, outputs):
        seen.update(zip(batch["sample_id"], outputs.scores.tolist(), strict=True))
        return outputs.scores.sum(), {}

    trainer.step(batch_of(prompts, responses), loss)
    expected = np.array([seen[row] for row in range(4)], np.float32)
    assert_close(make("frozen", tmp_path, "score").scores(texts), expected)
    rows = [prompt + response for prompt, response in zip(prompts, responses, strict=True)]
    assert_close(scored_directly(model_folder(str(tmp_path)), rows)[:, 0], expected)


@pytest.mark.parametrize(
    ("kind", "tied"), [("gpt2", True), ("llama", True), ("llama", False), ("gpt_neox", False), ("mixtral", False)]
)
def test_every_weight_arrives(tmp_path, kind, tied):
    """A weight that a sync leaves out, such as a tied head, would stay stale in silence."""
    path = save_model(tmp_path / "model", kind, tie_word_embeddings=tied)
    trainer, receiver, batch = make("trainer", path), make("frozen", path), sample_batch()
    before = weights_of(receiver)
    assert_close(before, {n: p.data for n, p in AutoModelForCausalLM.from_pretrained(path).named_parameters()}, 0)
    for weight in trainer.network.weights.values():
        weight.held.add_(torch.randn(weight.shape) / 10)
    write_buckets(trainer.weight_buckets(), tmp_path / "sync")
    receiver.offload(["weights"]), receiver.onload(["weights"])
    receiver.receive_weights(read_buckets(tmp_path / "sync"), 3)
    receiver.offload(["weights"]), receiver.onload(["weights"])  # must not bring back the copy from before
    assert receiver.version == 3
    assert_close(receiver.logprobs(batch, 1.0), trainer.logprobs(batch, 1.0), 0)
    trainer.export(tmp_path / "export")
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "export")
    assert_close({name: parameter.data for name, parameter in exported.named_parameters()}, weights_of(trainer), 0)

    first, *rest = before.items()
    faults = {
        "missing": rest,
        "unknown": [first, *rest, ("x", first[1])],
        r"shape \[1\], not": [(first[0], torch.ones(1)), *rest],
    }
    for message, bucket in faults.items():
        with pytest.raises(StaleWeights, match=message):
            receiver.receive_weights(iter([bucket]), 4)
        with pytest.raises(StaleWeights):
            receiver.logprobs(batch, 1.0)


def test_a_flipped_bit_on_disk_is_noticed(tmp_path):
    file = write_buckets(make("frozen").weight_buckets(), tmp_path)[0]
    sound = file.read_bytes()
    for damaged in (sound[:-5000] + bytes([sound[-5000] ^ 1]) + sound[-4999:], sound[:-1]):
        file.write_bytes(damaged)
        with pytest.raises(StaleWeights):
            list(read_buckets(tmp_path))


def test_no_temporary_is_larger_than_a_chunk(tmp_path, monkeypatch):
    """Logits for all tokens at once would take more memory than the model."""
    monkeypatch.setitem(logprobs.LOGIT_CHUNK, "cpu", 64 * 32000)
    path, sizes = save_model(tmp_path, vocab_size=32000), []
    batch = batch_of([[5]], [np.arange(512) * 60])

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    fast = make("frozen", path)
    with Watch():
        found = fast.logprobs(batch, 0.8)
    assert max(sizes) == 64 * 32000
    assert_close(found, make("frozen", path, runtime={"fast_paths": False}).logprobs(batch, 0.8))


@pytest.mark.parametrize("window", [None, 5])
def test_the_layout_for_flash_attention(monkeypatch, tmp_path, window):
    """The kernel needs a GPU. This one follows its contract: the causal mask of each segment ends at its last key."""

    def kernel(query, key, value, query_bounds, key_bounds, longest_query, longest_key, *_, scale, **window):
        assert (query_bounds.diff().max(), key_bounds.diff().max()) == (longest_query, longest_key)
        parts = [
            state.tensor_split(bounds[1:-1].long())
            for state, bounds in ((query, query_bounds), (key, key_bounds), (value, key_bounds))
        ]
        outputs = []
        for q, k, v in zip(*parts, strict=True):
            mask = torch.ones(len(q), len(k), dtype=torch.bool).tril(len(k) - len(q))
            mask = mask.triu(len(k) - len(q) - window.get("window_size_left", len(k)))
            states = (state.transpose(0, 1) for state in (q, k, v))
            outputs.append(
                packing.scaled_dot_product_attention(*states, mask, scale=scale, enable_gqa=True).transpose(0, 1)
            )
        return [torch.cat(outputs)]

    model = make("frozen", save_model(tmp_path, "mistral", sliding_window=window, initializer_range=0.2))
    batches = [sample_batch(), with_a_system_message([0, 1, 2, 3]), with_a_system_message([0, 1, 1, 2])]
    expected = [model.logprobs(batch, 1.0).values.copy() for batch in batches]
    monkeypatch.setattr(packing, "has_flash", lambda _: True)
    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", kernel, raising=False)
    assert_close([model.logprobs(batch, 1.0).values.copy() for batch in batches], expected)


def test_a_model_with_a_tensor_missing_is_refused(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(save_model(tmp_path))
    model.save_pretrained(
        tmp_path, state_dict={k: v for k, v in model.state_dict().items() if k != "model.norm.weight"}
    )
    with pytest.raises(Refusal, match=r"'model\.norm\.weight' is missing"):
        make("frozen", tmp_path)
