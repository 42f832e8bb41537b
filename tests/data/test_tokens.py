"""Token ids, lengths, and the command."""

import json
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from conf.errors import Refusal
from stages.chat.tokens import Chat
from stages.model_files.folders import load_tokenizer, model_folder
from tests.data.support import chat, load, prompts, saved

MODEL = "random:llama"  # a token is a byte; the template adds 18 to a user's message
EOS = 2


@pytest.fixture(scope="module")
def tokenizer():
    return load_tokenizer(MODEL)


def test_a_prompt_that_the_template_makes_too_long_is_found_at_once(tmp_path):
    """An overlong prompt must not stop a run midway: it is measured with its template before any model loads."""
    rows = [{"prompt": "a" * 30}, {"prompt": chat("b" * 12)}, {"prompt": chat("first half, end")}]
    file, limit = saved(tmp_path / "a.jsonl", rows), "data.max_prompt_tokens=30"
    dropped = load(file, limit, model=MODEL)
    assert dropped.batch(range(len(dropped)))["prompt_ids"].lengths.tolist() == [30, 30]
    assert "Dropped 1 of 3 rows" in dropped.notes[0]
    cut = load(file, limit, "data.overlong=truncate", model=MODEL)
    assert (prompts(cut)[2], cut.notes[0][:16]) == (chat("st half, end"), "Truncated 1 of 3")
    with pytest.raises(Refusal, match=r"1 of 3 rows .*a.jsonl, line 3 \(33 tokens\)"):
        load(file, limit, "data.overlong=refuse", model=MODEL)
    with pytest.raises(Refusal, match=r"(?s)No row of .*Dropped 3 of 3"):
        load(file, "data.max_prompt_tokens=16", model=MODEL)


def test_a_prompt_leaves_room_for_the_response_in_every_models_positions(tmp_path):
    file = saved(tmp_path / "a.txt", "a" * 36 + "\n" + "b" * 37)
    data = load(
        file, "sampling.max_new_tokens=1500", "models.ppo_value.path=random:gpt2", "data.overlong=drop", model=MODEL
    )
    assert prompts(data) == ["a" * 36]
    assert "1536 positions of 'random:gpt2'" in data.notes[0]
    with pytest.raises(Refusal, match="leaves no room"):
        load(file, "sampling.max_new_tokens=2048", model=MODEL)


TEXTS = st.text("ab é漢", min_size=1, max_size=50).filter(str.strip)


@settings(max_examples=25)
@given(TEXTS | st.builds(chat, TEXTS) | st.builds(chat, TEXTS, TEXTS, TEXTS), TEXTS, TEXTS)
def test_a_truncated_pair_fits_and_keeps_the_text_around_its_middle(tmp_path, prompt, chosen, rejected):
    file = saved(tmp_path / "a.jsonl", [{"prompt": prompt, "chosen": chosen, "rejected": rejected}])
    limits = ("data.max_prompt_tokens=30", "data.max_tokens=40", "data.overlong=truncate")
    batch = load(file, "workflow=dpo", *limits, model=MODEL).batch([0])
    assert max(batch["prompt_ids"].lengths) <= 30
    assert max(batch["prompt_ids"].lengths + batch["response_ids"].lengths) <= 40
    assert chosen.startswith(batch["response"][0])
    assert rejected.startswith(batch["response"][1])
    whole, kept = (one if isinstance(one, str) else one[-1]["content"] for one in (prompt, batch["prompt"][0]))
    assert whole.endswith(kept)


def test_a_pair_is_the_finished_exchange_up_to_its_end_token(tmp_path, tokenizer):
    rows = [{"prompt": prompt, "chosen": "yes", "rejected": "no"} for prompt in (chat("Q"), "Q", None)]
    batch = load(saved(tmp_path / "a.jsonl", rows), "workflow=reward_model", model=MODEL).batch(range(3))
    joined = [[*start, *end] for start, end in zip(batch["prompt_ids"], batch["response_ids"], strict=True)]
    finished = Chat(tokenizer).encode_finished(batch["prompt"], batch["response"])
    assert joined == finished[:2] + [[*ids, EOS] for ids in finished[2:]]
    assert [tokenizer.decode(ids) for ids in batch["response_ids"]][::2] == ["yes</s>", "yes</s>", "es</s>"]
    assert (batch["chosen"].tolist(), batch["sample_id"].tolist()) == ([True, False] * 3, [0, 0, 1, 1, 2, 2])


@pytest.mark.parametrize(("ending", "expected"), [("<pad>\n", "A<pad>"), ("\n", "A\n</s>")])
def test_a_response_ends_at_the_templates_own_end_of_turn(ending, expected):
    tokenizer = load_tokenizer(MODEL)
    tokenizer.chat_template = tokenizer.chat_template.replace("</s>", "{{ " + json.dumps(ending) + " }}")
    ((_, response),) = Chat(tokenizer).encode_exchanges([chat("Q")], ["A"])
    assert tokenizer.decode(response) == expected


def test_the_template_sees_tools_and_what_it_refuses_is_a_bad_row(tmp_path):
    tokenizer = load_tokenizer(MODEL)
    strict = "{% if messages|length > 1 %}{{ raise_exception('one turn only') }}{% endif %}{{ tools|tojson }}"
    strict += "{{ messages[0].content }}"
    tokenizer.chat_template = strict
    tokenizer.save_pretrained(tmp_path / "model")
    saved(tmp_path / "model" / "config.json", "{}")
    rows = [{"prompt": chat("Q"), "tools": '[{"name": "add"}]'}, {"prompt": chat("a", "b", "c")}]
    data = load(saved(tmp_path / "a.jsonl", rows), "data.bad_rows=skip", model=str(tmp_path / "model"))
    assert tokenizer.decode(data.batch([0])["prompt_ids"][0]) == '[{"name": "add"}]Q'
    assert "line 2: the model's chat template refuses it: one turn only" in data.notes[0]


def command(*arguments):
    script = "import sys, flows.data; flows.data.main(); assert not {'torch', 'pyarrow'} & set(sys.modules)"
    return subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True, check=True)


def test_the_command_gives_the_same_ids_without_importing_torch(tmp_path, tokenizer):
    rows = [{"prompt": chat("é\u2028"), "answer": "007"}, {"prompt": "a" * 2000}, {"prompt": "b"}]
    file, model = saved(tmp_path / "a.jsonl", rows), f"models.policy.path={model_folder(MODEL)}"
    result = command(f"runtime.data_path={file}", model, "data.preview=jsonl", "data.max_prompt_tokens=1024")
    assert [json.loads(line) for line in result.stdout.splitlines()] == [
        {**row, "prompt_ids": Chat(tokenizer).encode_prompts([row["prompt"]])[0]} for row in rows[::2]
    ]
    assert "Dropped 1 of 3" in result.stderr


def test_the_command_needs_no_model(tmp_path):
    summary = command(
        f"runtime.data_path={saved(tmp_path / 'a.csv', 'Question,id' + chr(10) + chr(27) + '[2J,1')}"
    ).stdout
    assert "CSV, 1 rows, prompt in 'question'" in summary
    assert r"prompt: '\x1b[2J'" in summary
