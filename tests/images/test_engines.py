"""Caches tell images apart, a sampled placeholder is a token, and ranks with only text keep up with the others."""

import shutil

import numpy as np
import pytest
import torch

from conf.schema import SamplingConfig
from stages.engines.inputs import inputs_of
from stages.engines.requests import Request
from stages.engines.responses import respond
from stages.models.feature_cache import FeatureCache
from tests.engines.support import WorkerGroup, assert_close, first_gradients, loss_for
from tests.images.engines import DIALOGUES, ONE, OTHER, image_batch, seeing
from tests.images.tiny import their_inputs, their_logprobs, their_processor, user, vlm
from tests.models.tiny import load_whole

pytestmark = pytest.mark.usefixtures("alone")
GREEDY = SamplingConfig(max_new_tokens=4, temperature=0)


@pytest.mark.parametrize("family", ["gemma3", "qwen3_vl"])
def test_the_cache_of_turns_shares_a_start_only_up_to_where_the_images_differ(family, tmp_path):
    said = {"role": "assistant", "content": [{"type": "text", "text": "Yes."}]}
    dialogues = [[user(ONE, "This?")], [user(OTHER, "This?")], [user(ONE, "This?"), said, user(OTHER, "And?")]]
    sampler, model = seeing("sampler", vlm(family), tmp_path), load_whole(vlm(family))
    inputs = inputs_of(image_batch(vlm(family), tmp_path, dialogues, responses=[[]] * 3))
    sampler.open_stream(3)
    cached = []
    for ticket, (messages, one) in enumerate(zip(dialogues, inputs, strict=True)):
        ended = sampler.exchange({ticket: Request(one, 4, 0, GREEDY)})
        while not ended:
            ended = sampler.exchange({})
        wanted = their_logprobs(model, their_inputs(vlm(family), messages), ended[ticket].ids)
        np.testing.assert_allclose(ended[ticket].logprobs, wanted.detach(), atol=1e-4)
        cached.append(ended[ticket].cached_tokens)
    sampler.close_stream()
    assert cached[:2] == [0, inputs[1].image_spans[0, 0]]
    assert cached[2] >= len(inputs[0].prompt)


def test_a_group_computes_its_image_once_and_other_images_apart(tmp_path):
    folder = vlm("qwen3_vl")
    batch, frozen = (
        image_batch(folder, tmp_path, DIALOGUES[:3], responses=[[9]] * 3),
        seeing("frozen", folder, tmp_path),
    )
    first, other, again = frozen.logprobs(batch, 1.0)
    assert first == again != other
    assert frozen.meter.images == 2
    assert frozen.meter.tokens == 2 * len(batch["prompt_ids"][0]) - batch["image_spans"][0][0, 0]


@pytest.mark.parametrize("family", ["idefics3", "qwen3_5"])
def test_a_sampled_placeholder_is_an_ordinary_token(family, tmp_path):
    """transformers refuses such a row whole. Decoding one token at a time, it takes the placeholder as text."""
    folder, model = vlm(family), load_whole(vlm(family))
    response = [9, their_processor(folder).image_token_id, 11, 12]
    inputs = their_inputs(folder, DIALOGUES[0])

    def forced(_, ids):
        return [response[len(ids) - inputs["input_ids"].shape[1]]]

    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    logits = model.generate(**inputs, max_new_tokens=4, prefix_allowed_tokens_fn=forced, **options).logits
    wanted = torch.cat(logits).log_softmax(-1)[range(4), response]
    batch, trainer = image_batch(folder, tmp_path, DIALOGUES[:1], [response]), seeing("trainer", folder, tmp_path)
    np.testing.assert_allclose(trainer.logprobs(batch, 1.0).values, wanted, atol=1e-4)
    assert not trainer.step(batch, loss_for(batch)).skipped
    sampler = seeing("sampler", folder, tmp_path)
    assert len(
        respond(sampler, batch, np.zeros(1), SamplingConfig(max_new_tokens=6), batch["response_ids"]).logprobs[0]
    )


def test_images_cannot_be_lost_or_misplaced_in_silence(tmp_path):
    folder = vlm("llava")
    batch, sampler = image_batch(folder, tmp_path, DIALOGUES[:1]), seeing("sampler", folder, tmp_path)
    with pytest.raises(ValueError, match="needs image_spans"):
        sampler.generate(batch["prompt_ids"], np.zeros(1), GREEDY)
    moved = batch["prompt_ids"].like(np.roll(batch["prompt_ids"].values, 1))
    with pytest.raises(ValueError, match="does not fit the tokens"):
        sampler.generate(moved, np.zeros(1), GREEDY, image_spans=batch["image_spans"])


def test_features_are_shared_only_by_equal_towers_and_survive_damage(tmp_path):
    folder = vlm("qwen2_5_vl")
    batch, sender = image_batch(folder, tmp_path, DIALOGUES[:2]), seeing("frozen", vlm("qwen2_5_vl", 1), tmp_path)
    first, second = seeing("frozen", folder, tmp_path), seeing("trainer", folder, tmp_path)
    wanted = first.logprobs(batch, 1.0).values
    assert (second.logprobs(batch, 1.0).values == wanted).all()
    assert (first.meter.images, second.meter.images) == (2, 0)

    file = next((tmp_path / "image_features").iterdir())
    file.write_bytes(file.read_bytes()[:-4] + b"0000")
    assert (second.logprobs(batch, 1.0).values == wanted).all()
    assert second.meter.images == 1

    first.receive_weights(sender.weight_buckets(), 1)
    found = first.logprobs(batch, 1.0).values
    shutil.rmtree(tmp_path / "image_features")
    assert (sender.logprobs(batch, 1.0).values == found).all()


def test_the_feature_cache_keeps_to_its_limit(tmp_path):
    cache = FeatureCache(tmp_path, limit_gb=10_000 / 2**30)
    for name in range(20):
        cache.write(str(name), {"features": torch.full((500,), float(name))})
    assert 0 < sum(file.stat().st_size for file in tmp_path.iterdir()) <= 10_000


def stepped(folder, run, **settings):
    """Only the first row has an image, so in some pass a rank has text alone. It takes two steps."""
    batch = image_batch(folder, run, [DIALOGUES[4], DIALOGUES[3], [user("More words, and longer ones.")]])
    trainer = seeing("trainer", folder, run, runtime={"train_micro_batch_size": 1}, optimizer={"eps": 1e-2}, **settings)
    trainer.step(batch, loss_for(batch))
    gradients = first_gradients(trainer)
    trainer.step(batch, loss_for(batch))
    return gradients, trainer.logprobs_in_shares(batch, 1.0).values.copy()


@pytest.fixture(scope="module")
def pair():
    ranks = WorkerGroup(2)
    yield ranks
    ranks.close()


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_vl", {"zero_stage": 3}),
        ("qwen3_vl", {"zero_stage": 3, "train_vision": True, "gradient_checkpointing": True}),
        ("qwen3_vl", {"zero_stage": 2, "train_vision": True}),
        ("gemma3", {"sequence_parallel_size": 2}),
        pytest.param("qwen3_vl", {"sequence_parallel_size": 2, "train_vision": True}, marks=pytest.mark.long),
        pytest.param("gemma3", {"zero_stage": 3, "train_vision": True}, marks=pytest.mark.long),
        pytest.param("llava", {"zero_stage": 2, "train_vision": True}, marks=pytest.mark.long),
        pytest.param("idefics3", {"zero_stage": 3, "train_vision": True, "lora": {"rank": 2}}, marks=pytest.mark.long),
        pytest.param("qwen3_5", {"zero_stage": 3, "train_vision": True}, marks=pytest.mark.long),
    ],
)
def test_two_ranks_agree_with_one_though_a_rank_has_only_text(family, settings, pair, tmp_path):
    alone = {name: value for name, value in settings.items() if name in ("train_vision", "lora")}
    wanted = stepped(vlm(family), tmp_path, **alone)
    for found in pair.run(stepped, vlm(family), tmp_path, **settings):
        assert_close(found, wanted, tolerance=1e-3)
