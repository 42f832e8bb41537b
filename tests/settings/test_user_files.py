"""Experiment files as people and their editors save them, and files that stand for too much."""

import time

import pytest

from conf.errors import Refusal
from conf.load import load_config

BODY = "defaults:\n  - tiny\n  - _self_\nruntime:\n  seed: 7\n"
CLEAN = "# @package _global_\n" + BODY
SAVED_AS = {
    "a document marker": "---\n" + CLEAN + "...\n",
    "a marker at each end": "# @package _global_\n---\n" + BODY + "---\n",
    "a comment above": "# My run.\n#\n" + "# Long notes.\n" * 99 + CLEAN,
    "a directive": "%YAML 1.1\n---\n#@package _global_  \n" + BODY,
    "empty sections": CLEAN + "data:\n  # limit: 3\nmodels:\n  policy:\n  reward:\n    call:\n      args:\n",
    "pasted from a web page": CLEAN.replace("  ", "\xa0\xa0").replace(": 7", ":\xa07"),
    "Windows": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "Notepad's Unicode": CLEAN.replace("\n", "\r\n").encode("utf-16"),
}


def load(tmp_path, content, *overrides, suffix=".yaml"):
    (tmp_path / "experiment").mkdir(exist_ok=True)
    (tmp_path / "experiment" / f"mine{suffix}").write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_config(["+experiment=mine", *overrides], str(tmp_path))


@pytest.mark.parametrize("name", SAVED_AS)
def test_an_experiment_as_people_save_it_reads_as_the_clean_one(tmp_path, name):
    config = load(tmp_path, SAVED_AS[name])
    assert (config.runtime.seed, config) == (7, load(tmp_path, CLEAN))


def test_an_empty_runtime_and_the_other_suffix(tmp_path):
    assert load(tmp_path, CLEAN.replace("  seed: 7\n", ""), suffix=".yml").runtime.num_episode == 3


@pytest.mark.parametrize("name", ["exp.YAML", "exp"])
def test_a_suffix_may_be_in_capitals(tmp_path, name):
    (tmp_path / "exp.YAML").write_text("runtime: {seed: 7}")
    assert load_config([], config_path=str(tmp_path), config_name=name).runtime.seed == 7


def _in_args(lines):
    return CLEAN + "data:\n  template_args:\n" + "".join(f"    {line}\n" for line in lines)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (
            _in_args(["a0: &a0 [x]", *(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]" for n in range(1, 12))]),
            "10,000 values",
        ),
        (_in_args(["a: &a [*a]"]), "32 levels"),
        (_in_args(["a0: x", *(f"a{n}: '{f'${{.a{n - 1}}}' * 9}'" for n in range(1, 12))]), "limit of 2,000"),
        (_in_args(["a: " + "[" * 5000 + "]" * 5000]), "32 deep"),
        (CLEAN + "#" * 2**20, "1,048,576 bytes"),
        (CLEAN + "data:\n\tlimit: 3\n", "line 8 is not YAML"),
        (CLEAN + "runtime:\n  seed: 8\n", "duplicate key runtime"),
        ((CLEAN + "data: {system_prompt: café}").encode("cp1252"), "line 7: the byte 0xE9 is not utf-8"),
        (CLEAN.encode("utf-16-le"), "line 1: the byte 0x00"),
        ("# @package _global_\n- a\n", "key: value"),
        (CLEAN + "hydra: {job: {chdir: true}}", "hydra.job.chdir would do nothing"),
    ],
    ids=lambda value: value if len(value) < 40 else "",
)
def test_a_bad_experiment_is_refused_with_its_cause(tmp_path, content, cause):
    with pytest.raises(Refusal, match=cause):
        load(tmp_path, content)


def test_hydras_run_directory_is_the_run_directory(tmp_path):
    content = CLEAN + "hydra:\n  run:\n    dir: /runs/${runtime.exp_name}/${now:%Y}\n"
    assert load(tmp_path, content).runtime.output_dir == f"/runs/mine/{time.strftime('%Y')}"
    assert load(tmp_path, content, "runtime.output_dir=/other").runtime.output_dir == "/other"
    assert load(tmp_path, CLEAN, "hydra.run.dir=/typed").runtime.output_dir == "/typed"
