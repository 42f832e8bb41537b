"""What the viewer's pages say, without a browser."""

import json
import re
import shutil
import sys
from html import unescape

import httpx
import numpy as np
import pytest
from starlette.testclient import TestClient
from tokenizers import Tokenizer, decoders, models

from conf.redaction import Redactor
from flows.store.directory import RunDirectory
from flows.store.rewinding import supersede_after
from flows.store.samples import read_samples, sample_file, write_samples
from flows.store.token_values import read_token_values, tokenizer_file
from flows.view import reading
from flows.view.app import viewer
from flows.view.links import compare_link, link, run_link
from stages.batch import Batch, Ragged
from tests.support.processes import Command
from tests.view.support import SECRET, chart, links, words


@pytest.fixture
def get(runs):
    return TestClient(viewer(runs)).get


@pytest.fixture
def copy(runs, tmp_path):
    """A run that a test may change, and a viewer of that run alone."""
    return RunDirectory(shutil.copytree(runs / "graded", tmp_path / "run")), TestClient(viewer(tmp_path / "run")).get


def places(response):
    found = [re.search(r"episode=(\d+)&row=(\d+)", address) for address in links(response, "sample")]
    return [(int(match[1]), int(match[2])) for match in found]


def kept(path):
    return {
        (episode, row): sample
        for episode in (4, 3, 2, 1)
        for row, sample in enumerate(read_samples(path, "train", episode))
    }


def test_every_link_leads_to_a_page_and_no_page_changes_a_run_or_shows_a_secret(runs, get):
    before = {file: reading.stamp(file) for file in runs.rglob("*")}
    seen, waiting = set(), ["./"]
    while waiting:
        response = get(waiting.pop())
        assert response.status_code == 200, (response.url, words(response))
        assert SECRET not in re.sub("<[^>]+>", "", response.text)
        for address in links(response, r"\w+"):
            kind = re.sub(r"(key|episode|page)=\w+|row=[1-6]", "", address)
            waiting += [] if kind in seen else [address]
            seen.add(kind)
    assert {address.partition("?")[0] for address in seen} == {
        "run",
        "prompts",
        "prompt",
        "samples",
        "sample",
        "report",
    }
    assert {file: reading.stamp(file) for file in runs.rglob("*")} == before


def test_a_fall_in_reward_is_traced_to_prompts_that_are_never_solved_and_were_not_kept(runs, get):
    assert not any("hard" in sample["prompt"] for sample in kept(runs / "graded").values())
    page = get(run_link(runs, runs / "graded"))
    assert "Episode 2 drew 2 prompt(s) that are never solved, among its 4. Its pass rate fell from 100%" in words(page)
    assert "2 of them failed in other episodes too" in words(page)
    unsolved = get(next(address for address in links(page, "prompts") if "episode=2" in address))
    assert "2 never solved 1 sometimes solved 5 always solved" in words(unsolved)
    assert words(unsolved).endswith("hard seven 0% 0 of 8 2 hard eight 0% 0 of 8 2")
    one = get(links(unsolved, "prompt")[0])
    assert (chart(one, "Pass rate")["lines"][0]["x"], words(one).count("0 of these responses were kept")) == ([2, 4], 2)
    assert "8 never solved" in words(get("prompts?run=graded&pass_score=1.01"))


def test_a_sample_leads_to_its_prompts_responses_in_every_episode_also_in_a_fork(get):
    sample = get(link("sample", run="sweep/<b>fork", phase="train", episode=1, row=5))
    assert "Shade by advantage KL" in words(sample)
    prompt = get(links(sample, "prompt")[0])
    assert "easy two Pass rate 100%: 12 of 12" in words(prompt)
    assert places(prompt) == [(episode, row) for episode in (5, 3, 1) for row in (4, 5, 6, 7)]


@pytest.mark.parametrize("has_index", [True, False])
def test_samples_are_searched_filtered_and_ordered(copy, has_index):
    directory, get = copy
    if not has_index:
        shutil.rmtree(directory.path / "scores")
    samples = kept(directory.path)
    wanted = [
        ({"text": "MIXED"}, lambda sample: "mixed" in sample["prompt"]),
        ({"text": "äRGER 4"}, lambda sample: "five" in sample["prompt"]),
        ({"text": "mixed", "min_score": 0.7}, lambda sample: "mixed" in sample["prompt"] and sample["score"]),
        ({"max_score": 0}, lambda sample: not sample["score"]),
        ({"finish_reason": "stop"}, lambda sample: sample["finish_reason"] == "stop"),
        ({"sign": "length_limit", "max_score": 0}, lambda one: one["finish_reason"] == "length" and not one["score"]),
        ({"sign": "tool_errors"}, lambda sample: False),
        ({"text": "finish_reason"}, lambda sample: False),
    ]
    for query, matches in wanted:
        assert places(get(link("samples", **query))) == [at for at, one in samples.items() if matches(one)], query
    assert places(get("samples?first=2&last=2")) == [(2, row) for row in range(8)]
    lowest = get("samples?order=lowest")
    assert places(lowest) + places(get(links(lowest, "samples")[-1])) == sorted(
        samples, key=lambda place: samples[place]["score"]
    )


def test_each_kept_sample_has_its_own_advantages(runs):
    directory = RunDirectory(runs / "graded")
    ids = [sample["response_ids"] for sample in read_samples(directory.path, "train", 2)]
    values = [read_token_values(directory.path, "train", 2, row, own) for row, own in enumerate(ids)]
    scores = np.array([sample["score"] for sample in read_samples(directory.path, "train", 2)][4:])
    assert 0 < scores.mean() < 1
    assert [np.sign(own["advantage"]).tolist() for own in values[4:]] == [
        [sign] * len(own) for sign, own in zip(np.sign(scores - scores.mean()), ids[4:], strict=True)
    ]
    assert read_token_values(directory.path, "train", 2, 0, ids[1]) == {}


def test_tokens_are_shaded_and_keep_their_spaces_and_characters_but_no_secret(copy):
    directory, get = copy
    vocabulary = ["▁two", "▁words", "<0xE6>", "<0x97>", "<0xA5>", "▁result", f"▁{SECRET}"]
    tokenizer = Tokenizer(models.WordLevel({token: number for number, token in enumerate(vocabulary)}, "▁two"))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.save(str(tokenizer_file(directory.path)))
    ids = Ragged.from_rows([[6], [0, 1, 5, 2, 3, 4]], np.int32)
    columns = {
        "group_id": [0, 0],
        "prompt": ["p", "p"],
        "response": [SECRET, "two words"],
        "response_ids": ids,
        "loss_mask": ids.like(np.array([1, 1, 1, 0, 1, 1, 1], bool)),
        "advantages": ids.like(np.array([0, 2.0, -1, 9, 0, 0, 0])),
        "sampler_logprobs": ids.like(np.array([0, -1.0, -1, 0, -1, -1, -1])),
        "ref_logprobs": ids.like(np.array([0, -1.0, -1, 0, -1, -4, -1])),
    }
    write_samples(directory.path, "train", 1, Batch(columns), 2, Redactor({"key": SECRET}), 0)

    def pieces(shade):
        page = get(f"sample?phase=train&episode=1&row=1&shade={shade}").text
        return [(unescape(text), int(shade)) for shade, text in re.findall(r'"shade(-?\d)" title="[^"]+">(.*?)<', page)]

    assert pieces("advantage") == [("two", 4), (" words", -2), (" result", 0), ("日", 0)]
    assert pieces("kl") == [("two", 0), (" words", 0), (" result", 0), ("日", 4)]
    assert re.search('"untrained"><span[^>]+> result</span></span>', get("sample?phase=train&episode=1&row=1").text)
    withheld = get("sample?phase=train&episode=1&row=0")
    assert (SECRET in withheld.text, "has no numbers for its tokens" in withheld.text) == (False, True)


def test_a_conversation_is_shown_whole_and_is_found_by_a_tools_result(copy):
    directory, get = copy
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "add"}}]}
    messages = [call, {"role": "tool", "content": 'the "sum"\nis 3'}, {"role": "assistant", "content": "Three."}]
    pieces = [("Add.", False), ("<call>", True), ("<result>", False), ("Three.", True)]
    columns = {
        "group_id": [0],
        "prompt": [[{"role": "user", "content": "Add."}]],
        "response": ["Three."],
        "rollout_messages": [messages],
        "transcript": [[{"row": 0, "text": text, "trained": trained} for text, trained in pieces]],
    }
    write_samples(directory.path, "train", 1, Batch(columns), 1, Redactor({}), 0)
    found = get(link("samples", text='"sum"\nis'))
    assert 'Found in: the "sum" is 3' in words(found)
    page = get(links(found, "sample")[0])
    turns = 'user Add. assistant tool_calls: [{"function": {"name": "add"}}] tool the "sum" is 3 assistant Three.'
    assert turns in words(page)
    shown = re.findall('<span class="(un)?trained">(.*?)<', page.text.partition("card text tokens")[2])
    assert [(unescape(text), not negation) for negation, text in shown] == pieces


def test_runs_are_compared_with_their_changes_and_findings(runs, get):
    page = get(compare_link(runs, [runs / "graded", runs / "sweep" / "<b>fork", runs / "gone"]))
    assert "Held-out reward (higher is better)" in words(page)
    assert "models.ppo_policy.optimizer.lr 0.001 0.002" in words(page)
    assert "There is no run 'gone'" in words(page)
    drawn = chart(page, "KL to the reference")
    assert {line["name"]: len(line["x"]) for line in drawn["lines"]} == {"graded": 4, "sweep/<b>fork": 5}
    marks = [(mark["kind"], mark["episode"]) for mark in drawn["marks"] if "fork" in mark["text"]]
    assert marks == [("change", 5), ("onset", 2)]


def test_a_run_of_the_first_release_opens_and_says_what_it_lacks(get):
    assert "only the kept samples count" in words(get("prompts?run=old"))
    assert "An earlier release stored it" in words(get("sample?run=old&phase=train&episode=1&row=0"))
    assert "1 of 3 episodes" in words(get("report?run=old"))


def test_episodes_that_are_taken_back_and_written_anew_show_once_and_as_they_are_now(copy):
    directory, get = copy
    first = get("samples?text=easy")
    version = {"If-None-Match": unescape(re.search('data-version="(.+?)"', first.text)[1])}
    assert (get("samples?text=easy", headers=version).status_code, places(first)[0]) == (304, (4, 0))
    assert places(get("samples?text=anew")) == []
    assert "0 of 8" in words(get("prompts"))
    supersede_after(directory, 1)
    columns = {"group_id": [0], "prompt": ["hard"], "response": ["anew"], "finish_reason": ["stop"], "score": [1.0]}
    write_samples(directory.path, "train", 2, Batch(columns), 1, Redactor({}), 0)
    assert places(get("samples?text=anew")) == [], "the episode is not finished"
    directory.metrics.append({"episode": 2, "seconds": 1, "reward_mean": 5})
    assert {episode for episode, _ in places(get("samples?text=easy", headers=version))} == {1}
    assert places(get("samples?text=anew")) == [(2, 0)]
    assert "0 never solved" in words(get("prompts"))
    assert chart(get("run"), "Reward")["lines"][0]["y"] == [1, 5]


def test_numbers_that_are_not_finite_and_a_line_half_written_break_no_chart(copy):
    directory, get = copy
    with open(directory.metrics.path, "a") as stream:
        stream.write(json.dumps({"episode": 5, "seconds": 1, "reward_mean": float("nan")}) + '\n{"episode": 6, "rew')
    assert chart(get("run"), "Reward")["lines"][0]["y"][4:] == [None]


@pytest.mark.parametrize("name", ["run.json", "config.yaml", "plan.json", "metrics.jsonl"])
def test_a_damaged_run_is_named_and_the_others_open(runs, tmp_path, name):
    for folder in ("whole", "damaged"):
        shutil.copytree(runs / "html", tmp_path / folder)
    (tmp_path / "damaged" / name).write_bytes(b"\0\0{\n")
    get = TestClient(viewer(tmp_path)).get
    assert links(get("/"), "run") == ["run?run=whole"]
    page = get("run?run=damaged")
    assert (page.status_code, name.partition(".")[0] in words(page)) == (409, True)


def test_damaged_samples_scores_and_tokens_cost_only_themselves(copy):
    directory, get = copy
    file = sample_file(directory.path, "train", 4)
    file.write_bytes(b"\0" + file.read_bytes())
    for file in (*directory.path.glob("scores/train-000003.*"), *directory.path.glob("tokens/train-*")):
        file.write_text("{")
    page = get("samples?first=3")
    assert (len(places(page)), "left out, in train-000004.jsonl" in words(page)) == (15, True)
    assert "Of 1 episode(s), only the kept samples count" in words(get("prompts"))
    assert "has no numbers for its tokens" in words(get("sample?phase=train&episode=3&row=0"))


def test_no_address_reaches_outside_the_folder(runs, tmp_path):
    shutil.copytree(runs / "html", tmp_path / "shown" / "run")
    shutil.copytree(runs / "html", tmp_path / "hidden")
    (tmp_path / "private").write_text("not a report")
    (tmp_path / "shown" / "run" / "report.html").unlink()
    (tmp_path / "shown" / "run" / "report.html").symlink_to(tmp_path / "private")
    get = TestClient(viewer(tmp_path / "shown")).get
    addresses = [run_link(tmp_path / "shown", tmp_path / "hidden"), link("report", run=tmp_path / "hidden")]
    addresses += [link("sample", run="run", phase="../../../hidden/samples/train", episode=1, row=0)]
    addresses += ["static/%2e%2e/app.py", "plotly/%2e%2e/__init__.py", "run?run=%00"]
    assert [get(address).status_code for address in addresses] == [404] * len(addresses)
    assert "1 episodes, finished" in words(get("report?run=run"))


@pytest.mark.parametrize("query", ["min_score=high", "page=0", "sign=odd", "order=best", "max_score=nan"])
def test_a_bad_parameter_is_named(get, query):
    page = get(f"samples?run=graded&{query}")
    assert (page.status_code, query.partition("=")[0] in words(page)) == (400, True)


def test_the_command_has_the_guards_of_the_ui(runs, tmp_path):
    arguments = [sys.executable, "-m", "flows.view", runs, "--port", 0, "--allow-host", "rota.example.org"]
    with Command(arguments, tmp_path / "log", {"PREFECT_HOME": str(tmp_path)}) as command:
        url = command.until(lambda: re.search(r"(http://127.0.0.1:\d+/)\n", command.output), "its address")[1]
        password = (tmp_path / "rota-serve-password").read_text().strip()
        assert password not in command.output

        def get(**headers):
            return httpx.get(url, auth=tuple(password.split(":")), headers=headers, trust_env=False)

        assert httpx.get(url, trust_env=False).status_code == 401
        assert [get(Host=name).status_code for name in ("rota.example.org", "other.example.org")] == [200, 403]
        assert get(Origin="http://other.example.org").status_code == 403
        policy = get().headers["content-security-policy"]
        assert ("frame-ancestors" in policy, "default-src 'none'" in policy, "unsafe" in policy) == (True, True, False)
