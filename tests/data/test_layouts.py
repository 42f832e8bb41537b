"""The layouts of other systems."""

import pytest

from conf.errors import Refusal
from tests.data.support import chat, examples, load, prompts, saved

SYSTEM = {"role": "system", "content": "S"}
SHAREGPT = [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]
HH = "\n\nHuman: a\n\nAssistant: b\n\nHuman: c\n\nAssistant:"


@pytest.mark.parametrize(
    ("row", "prompt", "rest"),
    [
        ({"prompt": chat("Q"), "reward_model": {"ground_truth": "7"}, "images": []}, chat("Q"), "reward_model images"),
        ({"prompt": [{"role": "user", "content": [{"type": "text", "text": "Q"}]}]}, chat("Q"), ""),
        ({"input": "Q", "label": "7", "metadata": {}}, "Q", "label metadata"),
        ({"messages": chat("Q", "A")}, chat("Q"), "completion"),
        ({"question": "Q", "answer": "#### 7"}, "Q", "answer"),
        ({"instruction": "Q", "input": "I", "output": "A"}, chat("Q\nI"), "input output"),
        (
            {"instruction": "Q", "system": "S", "history": [["a", "b"]]},
            [SYSTEM, *chat("a", "b", "Q")],
            "system history",
        ),
        ({"conversations": SHAREGPT, "system": "S"}, [SYSTEM, *chat("Q")], "system completion"),
        ({"chosen": HH + " yes sir", "rejected": HH + " yes no"}, HH, "chosen rejected"),
    ],
)
def test_prompts(tmp_path, row, prompt, rest):
    (example,) = examples(load(saved(tmp_path / "a.jsonl", [row])))
    assert (example.prompt, set(example.row)) == (prompt, set(rest.split()))


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"prompt": "Q", "completion": "A", "label": True}, "Q"),
        ({"prompt": chat("Q"), "completion": chat("Q", "A")[1:]}, chat("Q")),
        ({"prompt": "Q", "messages": chat("Q", "A")}, chat("Q")),
        ({"instruction": "Q", "output": "A"}, chat("Q")),
        ({"conversations": SHAREGPT}, chat("Q")),
        ({"text": "A"}, ""),
    ],
)
def test_completions(tmp_path, row, prompt):
    assert examples(load(saved(tmp_path / "a.jsonl", [row]), "workflow=sft"))[0][:2] == (prompt, ("A",))


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"prompt": "Q", "chosen": " A", "rejected": " B"}, "Q"),
        ({"chosen": " A", "rejected": " B"}, ""),
        ({"chosen": HH + " A", "rejected": HH + " B"}, HH),
        ({"chosen": chat("Q", " A"), "rejected": chat("Q", " B")}, chat("Q")),
        ({"prompt": "Q", "chosen": chat("Q", " A"), "rejected": chat("Q", " B")}, chat("Q")),
        ({"prompt": chat("Q"), "chosen": chat("Q", " A")[1:], "rejected": chat("Q", " B")[1:]}, chat("Q")),
        ({"query": "Q", "response": ["C", " B", " A"], "score": [1, 0, 2]}, "Q"),
        ({"conversations": SHAREGPT[:1], "chosen": {"from": "gpt", "value": " A"}, "rejected": " B"}, chat("Q")),
    ],
)
def test_pairs(tmp_path, row, prompt):
    assert examples(load(saved(tmp_path / "a.jsonl", [row]), "workflow=dpo"))[0][:2] == (prompt, (" A", " B"))


def test_rows_are_paired_by_a_key(tmp_path):
    file = saved(
        tmp_path / "a.csv", "Mood,Text,id,stars\nsad,It is bad,1,1\nglad,Yes,2,9\nglad,It is good,1,10\nsad,No,2,2"
    )
    for prefer in ("mood:Glad", "stars"):
        data = load(file, "workflow=dpo", "data.pair_by=id", f"data.prefer={prefer}")
        assert [one[:2] for one in examples(data)] == [("It is", (" good", " bad")), ("", ("Yes", "No"))]
    with pytest.raises(Refusal, match="line 2: 'Mood' prefers none"):
        load(file, "workflow=dpo", "data.pair_by=id", "data.prefer=mood:happy")


def test_an_ambiguous_file_lists_its_columns_and_a_key_decides(tmp_path):
    file = saved(tmp_path / "a.jsonl", [{"question": "a", "query": "b", "info": {"ask": "c"}}])
    with pytest.raises(Refusal, match=r"(?s)ambiguous.*'question', 'query', 'info'.*data.prompt_key"):
        load(file)
    assert [prompts(load(file, f"data.prompt_key={key}")) for key in ("Query", "info.ask", 1)] == [["b"], ["c"], ["a"]]
    with pytest.raises(Refusal, match="has no column 'ask'"):
        load(file, "data.prompt_key=ask")


def test_a_template_and_a_system_prompt(tmp_path):
    file = saved(tmp_path / "a.jsonl", [{"prompt": "Q"}, {"prompt": chat("Q")}])
    data = load(file, "data.prompt_template='{prompt} in boxed{}'", "data.system_prompt=S")
    assert prompts(data) == [[SYSTEM, *chat("Q in boxed{}")]] * 2


def test_images_are_not_dropped_in_silence(tmp_path):
    with pytest.raises(Refusal, match=r"a\.png' cannot be read"):
        load(saved(tmp_path / "a.jsonl", [{"prompt": chat("<image>"), "images": ["a.png"]}]))
