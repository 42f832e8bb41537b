"""Each kind of reward gets the images, in the form that its own system gives them."""

import base64
import io
import json
import pickle

import numpy as np
import pytest
import torch
import transformers
from PIL import Image, ImageDraw

from conf.errors import Refusal
from conf.schema import Config, ModelConfig, RuntimeConfig
from conf.schema.data import RowLengths
from conf.schema.reward import CallConfig, JudgeConfig
from stages.batch import Batch
from stages.engines.base import ModelSpec, RankContext
from stages.engines.settings import EngineSettings
from stages.images.for_users import image_url, with_lazy_images
from stages.images.store import ImageStore
from stages.rewards import judging
from stages.rewards.engine import CallableEngine
from stages.rewards.ranking import Ranking
from stages.rewards.reward import samples_of
from tests.images.engines import ONE, OTHER, WIDE, as_rota_has, seeing
from tests.images.test_workflows import settings
from tests.images.tiny import file_of, picture, save_vlm, their_inputs, their_logprobs, user, vlm
from tests.models.tiny import load_whole
from tests.support.in_process import run_config
from tests.support.service import chat_endpoint, judge

pytestmark = pytest.mark.usefixtures("alone")
REWARDS = """
import pickle

def keep(file, given):
    with open(file, "ab") as stream:
        pickle.dump(given, stream)

def rota(prompt, response, row, messages, file):
    keep(file, (prompt, row, messages))
    return 0

def trl(prompts, completions, images, file, **_):
    keep(file, (prompts, completions, images))
    return [0] * len(prompts)

def verl(solution_str, pictures, file, **_):
    keep(file, pictures)
    return 0

def openrlhf(queries, prompts, labels, file):
    keep(file, labels)
    return {"rewards": [0]}
"""
SYSTEM, ASKED = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Alike?"}


@pytest.fixture
def store(tmp_path):
    return ImageStore(tmp_path / "images")


def named(store, image):
    return store.add(file_of(image)).text


def batch_of(prompts, responses, rows=None, **columns):
    ids = np.arange(len(prompts))
    texts = {"prompt": tuple(prompts), "response": tuple(responses), "row": tuple(rows or [{}] * len(prompts))}
    return Batch({"sample_id": ids, "group_id": 0 * ids, **texts, **columns})


def rollout(store):
    """The policy spells the reference of an image that it was never shown, and a tool shows it another."""
    spelt = named(store, picture(9))
    call = {"type": "function", "function": {"name": "zoom", "arguments": {"on": spelt}}}
    return [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "name": spelt, "content": f"Here: {named(store, WIDE)}"},
        {"role": "assistant", "content": f"Yes. {spelt}"},
    ]


def two_images(store):
    images = [named(store, ONE), named(store, OTHER)]
    turns, prompt = rollout(store), [SYSTEM, ASKED | {"content": "".join([*images, "Alike?"])}]
    return batch_of([prompt], [turns[-1]["content"]], [{"images": images}], rollout_messages=(turns,))


def scored(batch, run, **model):
    config = Config(runtime=RuntimeConfig(output_dir=str(run)), row_lengths=RowLengths(expects_images=True))
    spec = ModelSpec("reward", ModelConfig(num_cpu=1, **model), "callable", "score", "float32")
    engine = CallableEngine(spec, RankContext(EngineSettings.of(config), run, "cpu"), config)
    try:
        return engine.scores(batch), engine.last_error
    finally:
        engine.close()


def given_to(function, batch, run, columns=None, **model):
    (run / "rewards.py").write_text(REWARDS)
    call = CallConfig(args={"file": str(run / function)}, columns=columns or {})
    assert scored(batch, run, function=f"{run}/rewards.py:{function}", call=call, **model)[1] == ""
    return pickle.loads((run / function).read_bytes())


def from_url(url):
    return Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))).convert("RGB")


def images_sent(message):
    return [from_url(part["image_url"]["url"]) for part in message["content"] if part["type"] == "image_url"]


def test_a_function_in_trls_style_gets_what_trl_gives_it(store, tmp_path):
    from trl.data_utils import prepare_multimodal_messages

    with_images = two_images(store)
    prompts = [*with_images["prompt"], [SYSTEM, ASKED]]
    rows, turns = [*with_images["row"], {"images": []}], with_images["rollout_messages"] * 2
    batch = batch_of(prompts, ["Yes."] * 2, rows, rollout_messages=turns)
    prompts, completions, images = given_to("trl", batch, tmp_path)
    assert images == [[ONE, OTHER], []]
    assert prompts == [prepare_multimodal_messages([SYSTEM, ASKED], own) for own in images]
    assert completions[0][1]["content"] == user("Here: ", WIDE)["content"]


def test_a_function_gets_no_image_that_the_policy_has_spelt(store, tmp_path):
    prompt, row, messages = given_to("rota", two_images(store), tmp_path)
    assert (prompt, row) == ([SYSTEM, user(ONE, OTHER, "Alike?")], {"images": [ONE, OTHER]})
    assert messages[0]["tool_calls"][0]["function"]["arguments"] == {"on": "[image]"}
    assert (messages[1]["name"], messages[2]["content"]) == ("[image]", "Yes. [image]")


def test_verl_and_openrlhf_get_a_column_of_images(store, tmp_path):
    assert given_to("verl", two_images(store), tmp_path, {"pictures": "images"}) == [ONE, OTHER]
    batch = batch_of(["Alike?"], ["Yes."], [{"image": named(store, ONE)}])
    assert given_to("openrlhf", batch, tmp_path, {"labels": "image"}) == [ONE]


def test_a_function_that_may_not_see_gets_a_word(store, tmp_path):
    prompt, row, messages = given_to("rota", two_images(store), tmp_path, see_images=False)
    assert (prompt[1]["content"], row) == ("[image][image]Alike?", {"images": ["[image]"] * 2})
    assert messages[1]["content"] == "Here: [image]"


def test_an_image_is_read_once_it_is_used_and_each_sample_has_its_own(store):
    reference = named(store, ONE)
    first, second, unused = with_lazy_images([reference, reference, named(store, OTHER)], store)
    ImageDraw.Draw(first).rectangle((0, 0, 9, 9), "red")
    for file in store.folder.iterdir():
        file.unlink()
    assert (unused.size, unused.mode) == (OTHER.size, "RGB")
    assert np.array_equal(np.asarray(second), np.asarray(ONE))
    assert first.getpixel((0, 0)) == (255, 0, 0) != second.getpixel((0, 0))
    with pytest.raises(FileNotFoundError):
        unused.tobytes()


def test_a_service_gets_data_urls_and_no_error_repeats_them(store, tmp_path):
    with judge() as service:
        scored(two_images(store), tmp_path, url=service.url)
    (body,) = service.answered
    assert images_sent(body["prompt"][1]) == list(map(from_url, body["row"]["images"])) == [ONE, OTHER]
    assert images_sent(body["messages"][1]) == [WIDE]
    assert "<image:" not in json.dumps(body)
    with chat_endpoint(lambda body: (400, f"Bad: {body['row']}")) as (url, _):
        error = scored(two_images(store), tmp_path, url=url)[1]
    assert "Bad: {\\'images\\': [\\'[image]\\', \\'[image]\\']}" in error


def test_a_photograph_is_sent_upright_and_without_its_notes(store):
    exif = Image.Exif()
    exif[0x0112], exif[0x010F] = 6, "A phone"
    plain, turned = file_of(WIDE, "JPEG"), file_of(WIDE, "JPEG", exif=exif)
    assert image_url(store.add(plain).digest, store) == f"data:image/jpeg;base64,{base64.b64encode(plain).decode()}"
    url = image_url(store.add(turned).digest, store)
    assert np.array_equal(from_url(url), Image.open(io.BytesIO(plain)).transpose(Image.ROTATE_270))
    assert b"A phone" not in base64.b64decode(url.partition(",")[2])


@pytest.mark.parametrize("see_images", [True, False])
def test_a_judge_behind_an_endpoint_is_told_which_image_is_where(see_images, store, tmp_path):
    rubric = JudgeConfig(rubric="Is it right?", model="any", columns=["images"])
    with chat_endpoint(lambda body: "Score: 7") as (url, requests):
        scores, _ = scored(two_images(store), tmp_path, url=url, judge=rubric, see_images=see_images)
    assert scores.tolist() == [7]
    asked = requests[0]["messages"][1]
    if not see_images:
        assert json.loads(asked["content"])["prompt"][1]["content"] == "[image][image]Alike?"
        return
    assert images_sent(asked) == [ONE, OTHER, WIDE]
    assert [part["text"][-10:] for part in asked["content"][:-1:2]] == ["[image 1] ", "[image 2] ", "[image 3] "]
    case = json.loads(asked["content"][-1]["text"])
    assert case["prompt"][1]["content"] == "[image 1][image 2]Alike?"
    assert case["reference"] == {"images": ["[image 1]", "[image 2]"]}
    assert [turn["content"] for turn in case["response"]] == ["", "Here: [image 3]", "Yes. [image]"]


def test_a_ranked_group_shows_its_image_once_and_no_response_claims_it(store):
    prompt = [{"role": "user", "content": named(store, ONE)}]
    samples = [sample for _, sample in samples_of(batch_of([prompt] * 2, ["A dog.", "I drew [image 1]."]))]
    shown, _, case = Ranking(samples, JudgeConfig(rubric="Right?", group=True), 0, 1).quoted_case().partition("\n\n")
    assert shown.count("<image:") == case.count("[image 1]") == 1
    assert {one["response"] for one in json.loads(case)["responses"]} == {"A dog.", "I drew [image 1]."}


def test_a_judge_of_the_run_gives_the_expected_score_of_transformers(store, tmp_path):
    folder, rubric = vlm("qwen3_vl"), JudgeConfig(rubric="Right?", min_score=1, max_score=3)
    prompts = [as_rota_has([user(image, "What?")], tmp_path) for image in (ONE, OTHER, picture(5, (900, 2)))]
    batch = batch_of(prompts, ["A dog."] * 3)
    engine = seeing("judge", folder, tmp_path, judge=rubric)
    scores, model = engine.scores(batch), load_whole(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    for row, image in enumerate([ONE, OTHER]):
        text = judging.question(samples_of(batch)[row][1], rubric)[0]["content"]
        before, _, after = text.partition(named(store, image))
        inputs = their_inputs(folder, [user(before, image, after)])
        verdicts = [tokenizer.encode(f"Score: {mark}<|im_end|>", add_special_tokens=False) for mark in (1, 2, 3)]
        chances = torch.stack([their_logprobs(model, inputs, ids).sum() for ids in verdicts]).softmax(0)
        assert scores[row] == pytest.approx((chances @ torch.tensor([1.0, 2, 3])).item(), abs=1e-4)
    assert abs(scores[0] - scores[1]) > 1e-3
    assert np.isnan(scores[2])
    assert "aspect ratio" in engine.last_error


def test_a_reward_model_scores_rollouts_with_a_tools_images_as_transformers_does(store, tmp_path):
    folder = save_vlm(tmp_path / "reward", "gemma3")
    torch.manual_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder, num_labels=1).eval()
    model.save_pretrained(folder)

    def said(text):
        return {"role": "assistant", "content": [{"type": "text", "text": text}]}

    whole = [[user(ONE, "What?"), said("Zoom."), user(image), said("A dog.")] for image in (OTHER, WIDE)]
    prompts, turns = zip(*((own[:1], own[1:]) for own in (as_rota_has(one, tmp_path) for one in whole)), strict=True)
    scores = seeing("frozen", folder, tmp_path, head="score").scores(
        batch_of(prompts, ["A dog."] * 2, rollout_messages=turns)
    )
    wanted = [model(**their_inputs(folder, one, generates=False)).logits.item() for one in whole]
    assert scores.tolist() == pytest.approx(wanted, abs=1e-4)
    assert abs(wanted[0] - wanted[1]) > 1e-3


def test_the_room_of_a_judge_counts_the_tokens_of_images(tmp_path):
    folder = save_vlm(tmp_path / "judge", "qwen3_vl", max_position_embeddings=8000)
    file = folder / "preprocessor_config.json"
    sizes = {"shortest_edge": 9000 * 16 * 16, "longest_edge": 10_000 * 16 * 16}
    file.write_text(json.dumps(json.loads(file.read_text()) | {"size": sizes}))
    more = [f"models.reward.path={folder}", "models.reward.judge.rubric=Right"]
    with pytest.raises(Refusal, match=r"has 8000 positions.* takes \d+ before any response: '\[image\]What"):
        run_config(settings(tmp_path, "grpo", vlm("qwen3_vl"), *more))


def test_see_images_is_refused_for_a_reward_that_reads_only_text(tmp_path):
    more = ["models.reward.function=length", "models.reward.see_images=false"]
    with pytest.raises(Refusal, match="see_images would do nothing: the reward 'length' reads only text"):
        run_config(settings(tmp_path, "grpo", vlm("qwen3_vl"), *more))
