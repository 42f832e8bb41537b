"""Functions in the styles of TRL, verl and OpenRLHF, and many calls in flight."""

import threading
import time

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from conf.errors import Refusal
from conf.load import load_config
from conf.schema import ModelConfig
from conf.schema.reward import CallConfig
from stages import Batch, Context
from stages.model_files.folders import load_tokenizer
from stages.ops.failures import NOT_APPLICABLE, is_not_applicable
from stages.ops.reward import require_some_score
from stages.ops.sums import weighted_sum
from stages.rewards.checks import check_columns, check_settings
from stages.rewards.functions import load_reward
from stages.rewards.reward import Answer
from tests.stages.helpers import metric, ragged
from tests.stages.scoring import CHAT, FILE, scored
from tests.support.service import serving

NAN = np.nan


def settings_of(name, **call):
    return ModelConfig(function=f"{FILE}:{name}", num_cpu=1, call=CallConfig(**call))


@pytest.mark.parametrize(("prompt", "completion"), [("why?", "b"), (CHAT, [{"role": "assistant", "content": "b"}])])
def test_trl_gets_lists_of_prompts_completions_ids_and_columns(prompt, completion):
    rows = [{"level": 1, "answer": "x"}, {"level": 2}]
    _, context = scored(settings_of("trl_echo"), ["a", "b"], rows, prompt=prompt, episode=4)
    extras = context.state["extras"][1]
    assert extras["seen"] == repr((prompt, completion, [1, 2]))
    assert extras["columns"] == repr({"level": 2, "answer": None})
    assert metric(context, "reward_step") == 6  # three episodes of two steps


@pytest.mark.parametrize(("batch_size", "sizes"), [(7, [6] * 6 + [3] * 3), (2, [3] * 9)])
def test_a_batch_function_sees_whole_groups(batch_size, sizes):
    assert_array_equal(scored(settings_of("trl_echo", batch_size=batch_size), ["a"] * 9, group=3)[0], sizes)


def test_trls_none_is_a_failure_only_beside_a_score_and_an_error_costs_only_its_group():
    scores, context = scored(settings_of("trl_number"), ["1", "none", "3", "oops", "nan", "inf"], group=2)
    assert_array_equal(scores, [1, NAN, NAN, NAN, NAN, NAN])
    assert is_not_applicable(scores).tolist() == [False, False, False, False, True, False]
    assert (metric(context, "reward_failures"), metric(context, "reward_not_applicable")) == (4, 1)


def test_a_sum_leaves_out_what_does_not_apply_but_not_what_failed():
    none = NOT_APPLICABLE
    parts = {"score_a": [1, none, none, NAN], "score_b": [10, 10, none, 10], "score_c": [0, 0, 0, 0]}
    batch = Batch({name: np.array(values, np.float32) for name, values in parts.items()} | {"group_id": np.arange(4)})
    context = Context(load_config([]))
    total = weighted_sum(batch, context, weights={"score_a": 1, "score_b": 0.5, "score_c": 0})["score"]
    assert_array_equal(total, [6, 5, NAN, NAN])
    assert (metric(context, "reward_failures"), metric(context, "reward_not_applicable")) == (1, 1)
    require_some_score(Batch({"score": total[2:], "group_id": [0, 1]}), context)
    with pytest.raises(RuntimeError, match="missing for all"):
        require_some_score(Batch({"score": total[[3, 3]], "group_id": [0, 1]}), context)


@pytest.mark.parametrize(
    ("name", "call", "expected"),
    [
        ("decorated", {"args": {"scale": 2}}, 4),
        ("mapped", {}, 2),
        ("partial", {}, 6),
        ("instance", {}, 6),
        ("Scaled", {"args": {"scale": 5}}, 10),
        ("make", {"args": {"scale": 5}}, 10),
        ("hidden", {"style": "trl"}, 2),
    ],
)
def test_any_callable_and_any_factory_of_one_will_do(name, call, expected):
    assert_array_equal(scored(settings_of(name, **call), ["ab"])[0], [expected])


def test_verl_takes_its_parquet_layout_and_logs_a_dicts_other_values():
    row = {"data_source": "sums", "reward_model": {"style": "rule", "ground_truth": "4"}, "extra_info": {"index": 7}}
    scores, context = scored(settings_of("verl_dict"), ["4", "5", "none"], [row] * 3)
    assert_array_equal(scores, [8, 7, NAN])
    assert [metric(context, f"reward_{name}") for name in ("acc", "mean", "extra_mean", "failures")] == [0.5, 7.5, 5, 1]
    assert context.state["extras"][0]["source"] == "sums"


def test_verls_batch_form_with_other_columns_and_arguments():
    settings = settings_of("verl_batch", columns={"ground_truths": "gold.text"}, args={"bonus": 2})
    scores, context = scored(settings, ["4", "5"], [{"gold": {"text": "4"}}] * 2, group=2)
    assert_array_equal(scores, [3, 2])
    assert metric(context, "reward_size") == 2


@pytest.mark.slow
def test_openrlhf_gets_the_templated_prompt_and_the_special_tokens():
    tokenizer = load_tokenizer("random:llama")
    prompt = tokenizer.apply_chat_template(CHAT, tokenize=False, add_generation_prompt=True)
    response = "so" + tokenizer.eos_token
    ids = {
        name: ragged([tokenizer.encode(text, add_special_tokens=False)] * 2, np.int32)
        for name, text in {"prompt_ids": prompt, "response_ids": response}.items()
    }
    scores, context = scored(settings_of("openrlhf"), ["so"] * 2, [{"label": "a"}, {"label": "b"}], prompt=CHAT, **ids)
    assert_array_equal(scores, [len(response)] * 2)
    assert context.state["extras"][1] == {"query": prompt + response, "label": "b", "size": 2, "scores": True}


@pytest.mark.slow
def test_an_openrlhf_function_for_one_sample_is_called_for_each():
    assert_array_equal(scored(settings_of("openrlhf_single"), ["", ""], [{"answer": 3}, {"answer": 4}])[0], [3, 4])


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (settings_of("verl_unfilled"), "nothing fills its parameter 'tokenizer'"),
        (settings_of("verl_dict", args={"sorce": 1}), "no parameter 'sorce'"),
        (settings_of("Scaled"), "missing a required argument: 'scale'"),
        (settings_of("make"), r"Its parameters are \(scale\)"),
        (settings_of("hidden"), "call.style"),
        (settings_of("together", columns={"row": "x"}), "call.columns would do nothing"),
        (settings_of("trl_topic"), r"(?s)parameter 'topic'.*no column 'topic'.*'answer'.*models.r.call.columns.topic="),
        (settings_of("verl_dict", args={"data_source": "x"}), "parameter 'ground_truth'"),
        (settings_of("openrlhf", columns={"labels": "gold"}), "no column 'gold'"),
    ],
)
def test_a_parameter_that_nothing_fills_is_refused_by_name(settings, cause):
    with pytest.raises(Refusal, match=cause):
        check_columns("r", settings, {"the data": [{"answer": 1}]})


def test_a_held_out_set_may_lack_a_column_only_if_rows_of_the_training_data_do():
    topical, held_out = settings_of("trl_topic"), {"held out": [{"answer": 1}]}
    for other_row in ({}, {"topic": None}):
        check_columns("r", topical, {"training": [other_row, {"topic": "a"}]} | held_out, "training")
    check_columns("r", topical, {"another": [{"topic": "a"}]} | held_out)
    with pytest.raises(Refusal, match="held out has no column 'topic'"):
        check_columns("r", topical, {"training": [{"topic": "a"}]} | held_out, "training")


def test_openrlhfs_labels_must_be_in_the_data_if_the_function_reads_them(tmp_path):
    (tmp_path / "own.py").write_text("def own(queries, prompts, labels): return [len(query) for query in queries]")
    check_columns("r", ModelConfig(function=f"{tmp_path}/own.py:own"), {"the data": [{}]})
    with pytest.raises(Refusal, match="'labels'"):
        check_columns("r", settings_of("openrlhf"), {"the data": [{}]})


@pytest.mark.parametrize("typed", ["models.r.call.batch_size", "models.r.call.concurrency"])
def test_a_typed_setting_that_a_function_has_no_use_for_is_refused(typed):
    check_settings("r", settings_of("instance"), [typed])
    check_settings("r", settings_of("verl_dict", batch_size=4, concurrency=4), [])
    with pytest.raises(Refusal, match=f"{typed} would do nothing"):
        check_settings("r", settings_of("verl_dict"), [typed])


def test_rotas_own_style_may_name_further_parameters_as_others_do(tmp_path):
    (tmp_path / "own.py").write_text("def own(prompt, response, row, completions=2): return completions")
    assert load_reward(ModelConfig(function=f"{tmp_path}/own.py:own"))("", "", {}) == 2


def test_an_answer_is_kept_through_an_outage_as_it_was():
    assert Answer.from_stored(Answer(1.5, extras={"acc": 1}).stored()) == Answer(1.5, extras={"acc": 1})
    assert np.isnan(Answer.from_stored(Answer(NAN).stored()).score)


def test_one_process_keeps_many_calls_of_an_async_function_in_flight():
    numbers = list(map(str, range(24)))
    assert_array_equal(scored(settings_of("together"), numbers, [{"count": 24}] * 24)[0], range(24))


def test_one_process_keeps_many_requests_to_a_service_in_flight():
    everyone = threading.Barrier(24, timeout=20)

    def handle(request, body):
        everyone.wait()
        request.send_response(200)
        request.end_headers()
        request.wfile.write(body["response"].encode())

    with serving(handle) as url:
        assert_array_equal(scored(ModelConfig(url=url, num_cpu=1), list(map(str, range(24))))[0], range(24))


def test_a_service_that_breaks_down_in_a_crowd_loses_no_sample():
    alone, answered = threading.Lock(), []

    def handle(request, body):
        is_alone = alone.acquire(blocking=False)
        if is_alone:
            time.sleep(0.05)
            answered.append(body["response"])
            alone.release()
        request.send_response(200 if is_alone else 500)
        request.end_headers()
        request.wfile.write(body["response"].encode())

    with serving(handle) as url:
        settings, numbers = ModelConfig(url=url, num_cpu=1, call=CallConfig(retries=0)), list(map(str, range(12)))
        assert_array_equal(scored(settings, numbers)[0], range(12))
    assert sorted(answered) == sorted(numbers)


@pytest.mark.parametrize(("culprit", "timeout_s"), [("crash", 30), pytest.param("block", 3, marks=pytest.mark.slow)])
def test_a_call_that_ends_its_process_costs_the_others_in_flight_nothing(culprit, timeout_s):
    scores, _ = scored(settings_of("unruly", timeout_s=timeout_s), ["1", culprit, "3", "4"])
    assert_array_equal(scores, [1, NAN, 3, 4])
