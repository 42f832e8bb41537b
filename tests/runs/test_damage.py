"""Whatever happens to a run directory's files, the run resumes to the same result or is refused by the file's name."""

import errno
import json
import os
import random
import shutil
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pytest

from conf.errors import Refusal
from flows.process.errors import RunFailed
from flows.report.history import History
from flows.report.page import write_report
from flows.store.directory import RunDirectory
from tests.support.in_process import Interrupted, resume, run, stop_at
from tests.support.results import outcome_of

SMALL = [
    *("workflow=rloo", "workflow.samples_per_prompt=2", "runtime.offload=never", "algorithm.kl_coef=0"),
    *("runtime.sample_per_episode=4", "runtime.train_global_batch_size=4", "runtime.chunk_size=2"),
    *("sampling.max_new_tokens=3", "data.eval_limit=1", "runtime.eval_episode_interval=1"),
]
COUNTING = """
from stages import stage

@stage()
def count(batch, context):
    context.state["calls"] = context.state.get("calls", 0) + 1
    context.log("calls", context.state["calls"])
    context.log("merit", -abs(context.episode - 2))
"""


@dataclass
class Stopped:
    """A run that is put back as it was for each case, always in the same place."""

    folder: Path
    pristine: Path
    expected: dict
    overrides: tuple = ()

    def fresh(self):
        shutil.rmtree(self.folder, ignore_errors=True)
        return shutil.copytree(self.pristine, self.folder)


def result_of(directory):
    export = {file.name: file.read_bytes() for file in directory.export.iterdir() if file.is_file()}
    return outcome_of(directory) | {"export": export, "baseline": directory.metadata().baseline}


def kept(folder, *overrides):
    pristine = shutil.copytree(folder, folder.with_name(f"{folder.name}-pristine"))
    return Stopped(folder, pristine, result_of(resume(folder, *overrides)), overrides)


def as_of_the_first_release(folder):
    """The release's own fixture would not do: what is computed again there has another processor's rounding."""
    shutil.rmtree(folder / "copies")
    for file in (folder / "run.json", *folder.glob("checkpoints/*/manifest.json")):
        newer = ("checksum", "settings", "pinned", "code", "export_files", "best")
        file.write_text(
            json.dumps({key: value for key, value in json.loads(file.read_text()).items() if key not in newer})
        )
    return folder


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """One that was extended and stopped in mid-episode, the same when finished, and one of the first release."""
    home = tmp_path_factory.mktemp("damage")
    (home / "mine").mkdir()
    (home / "mine" / "counting.py").write_text(COUNTING)
    (home / "mine" / "words.txt").write_text("some data\n")
    own = [f"+workflow.eval.count.op={home}/mine/counting.py:count", "workflow.best=eval_merit"]
    run(home / "stopped", *SMALL, *own, "runtime.num_episode=2", "runtime.save_episode_interval=3")
    with pytest.raises(Interrupted):
        resume(home / "stopped", "runtime.num_episode=5", before_step=stop_at(5, "advantage"))
    stopped = kept(home / "stopped")
    finished = kept(shutil.copytree(home / "stopped", home / "finished"), "runtime.export_best=true")
    first = kept(as_of_the_first_release(shutil.copytree(stopped.pristine, home / "first")))
    done = shutil.copytree(home / "stopped", home / "done")
    return {"stopped": stopped, "best": finished, "finished": kept(done), "first": first}


def cut(content, rng):
    return content[: rng.randrange(len(content) or 1)]


def cut_at_a_line(content, rng):
    lines = content.splitlines(keepends=True)
    return b"".join(lines[: rng.randrange(len(lines) or 1)])


def zero_a_part(content, rng):
    start = rng.randrange(len(content) or 1)
    return content[:start] + bytes(len(content[start : start + 512])) + content[start + 512 :]


DAMAGES = {
    "cut": cut,
    "cut at a line": cut_at_a_line,
    "emptied": lambda content, rng: b"",
    "zeros": lambda content, rng: bytes(len(content)),
    "partly zeros": zero_a_part,
    "missing": None,
    "folder missing": None,
}


def damage(folder, rng):
    """Each entry at the top is as likely as any other, or nearly all cases would hit the journal."""
    top, how = rng.choice(sorted(folder.iterdir())), rng.choice(list(DAMAGES))
    files = sorted(file for file in top.rglob("*") if file.is_file()) if top.is_dir() else [top]
    file = rng.choice(files or [folder / "run.json"])
    if how == "folder missing" and file.parent != folder:
        shutil.rmtree(rng.choice([top, file.parent]))
    elif change := DAMAGES[how]:
        file.write_bytes(change(file.read_bytes(), rng))
    else:
        file.unlink()
    return file


def report_or_refusal(folder, victims):
    try:
        history = History(RunDirectory(folder))
        write_report(history)
    except Refusal as refusal:
        return any(victim.name in str(refusal) for victim in victims)
    saved = max((manifest.episode for manifest in history.directory.checkpoints.manifests()), default=0)
    episodes = [row["episode"] for row in history.metrics]
    return episodes == list(range(1, max(saved, len(episodes)) + 1))


def check_case(runs, seed):
    rng = random.Random(seed)
    name = rng.choice(["stopped", "stopped", "stopped", "finished", "best", "first"])
    base = runs[name]
    folder = base.fresh()
    victims = [damage(folder, rng) for _ in range(rng.choice([1, 1, 2]))]
    case = f"seed {seed}: {name}, {[str(victim.relative_to(folder)) for victim in victims]}"
    assert report_or_refusal(folder, victims), case
    try:
        result = result_of(resume(folder, *base.overrides))
    except (Refusal, RunFailed) as refusal:
        message, result = str(refusal), None
    if result is None:
        names = [name for victim in victims for name in (victim.name, victim.parent.name, "manifest.json")]
        assert any(name in message for name in names if name != folder.name), f"{case}: {message}"
        assert "Traceback" not in message, f"{case}: {message}"
        return "refused"
    # Samples can be lost together with their copy. The first release kept no copy.
    has_copies = name != "first" and not any(victim.parent.name == "copies" for victim in victims)
    if not has_copies and any(victim.parent.name == "samples" for victim in victims):
        result["samples"] = base.expected["samples"]
    assert result == base.expected, case
    return "same result"


def test_damage(runs):
    assert "same result" in [check_case(runs, seed) for seed in range(6)]


@pytest.mark.long
@pytest.mark.parametrize("first_seed", range(0, 320, 80))
def test_damage_in_many_ways(runs, first_seed):
    ends = Counter(check_case(runs, seed) for seed in range(first_seed, first_seed + 80))
    print(dict(ends))
    assert ends["same result"] > 2 * ends["refused"] > 0


STRANGERS = [
    *("README.md", "notes.txt", ".DS_Store", "._run.json", "helper.py", "episode-notes", "episode-000002-copy/a.txt"),
    *("train-notes.jsonl", "train-000001 copy.jsonl", "train.generation.mine.safetensors", "2024/results.csv"),
    *("000099/notes.txt", "mine.partial/draft.txt", "export.old.partial/a", "sync.py", "episode-000004/notes.txt"),
    *("episode-000005/ppo_policy/notes.txt", "config.yaml.partial", "mine.safetensors", "files-1/reward.py", "²/a"),
]


def add_strangers(folder, rng, count):
    added = {}
    for _ in range(count):
        folders = [folder, *sorted(entry for entry in folder.rglob("*") if entry.is_dir())]
        file = rng.choice([*folders, *[folder] * 3]) / rng.choice(STRANGERS)
        with suppress(FileExistsError, NotADirectoryError):
            file.parent.mkdir(parents=True, exist_ok=True)
            with open(file, "xb") as stream:
                stream.write(content := rng.randbytes(20))
            added[file] = content
    return added


def check_strangers(folder, home, seed, expected):
    rng, own = random.Random(seed), f"+workflow.eval.count.op={home}/mine/counting.py:count"
    settings = [*SMALL, own, "workflow.best=eval_merit", "runtime.save_episode_interval=1", "runtime.num_episode=3"]
    folder.mkdir()
    added = add_strangers(folder, rng, 4)
    with pytest.raises(Interrupted):
        run(folder, *settings, "runtime.keep_checkpoints=1", before_step=stop_at(3, "advantage"))
    added |= add_strangers(folder, rng, 30)
    resume(folder)
    added |= add_strangers(folder, rng, 30)
    directory = resume(folder, "runtime.num_episode=5")
    write_report(History(directory))
    assert {file: file.read_bytes() for file in added} == added, f"seed {seed}"
    for file in added:
        file.unlink()
    assert result_of(directory) == expected, f"seed {seed}"


@pytest.mark.parametrize("seeds", [range(1), pytest.param(range(1, 31), marks=pytest.mark.long)])
def test_strangers_files_survive_a_start_a_resume_and_an_extension(runs, tmp_path, seeds):
    for seed in seeds:
        check_strangers(tmp_path / str(seed), runs["stopped"].folder.parent, seed, runs["stopped"].expected)


def test_an_evaluation_stage_keeps_its_state_across_a_resume(runs):
    assert [row["eval_calls"] for row in runs["stopped"].expected["metrics"]] == [2, 3, 4, 5, 6]


@pytest.mark.parametrize("marker", ['{"loss": 0.3}', '{"format": 1}', '{"format": "2.0"}', "[]", ""])
def test_someone_elses_run_json_makes_no_run_directory(tmp_path, marker):
    (tmp_path / "code").mkdir()
    files = {tmp_path / "run.json": marker, tmp_path / "config.yaml": "lr: 1\n", tmp_path / "code" / "a.py": "mine"}
    for file, text in files.items():
        file.write_text(text)
    for start in (run, resume):
        with pytest.raises(Refusal, match=r"run\.json' is damaged, or is not Rota's"):
            start(tmp_path)
    assert {file: file.read_text() for file in tmp_path.rglob("*") if file.is_file()} == files


def test_an_edit_of_the_settings_is_refused_and_the_advice_works(runs):
    folder = runs["stopped"].fresh()
    file = folder / "config.yaml"
    file.write_text(file.read_text().replace("max_new_tokens: 3", "max_new_tokens: 4"))
    with pytest.raises(Refusal, match=r"(?s)config\.yaml.*as an override"):
        resume(folder)
    file.unlink()
    assert result_of(resume(folder)) == runs["stopped"].expected


@pytest.mark.parametrize("key", ["pinned", "data", "checksum"])
def test_a_marker_without_one_of_its_entries_is_refused_and_its_copy_serves(runs, key):
    folder = runs["finished"].fresh()
    metadata = json.loads((folder / "run.json").read_text())
    del metadata[key]
    (folder / "run.json").write_text(json.dumps(metadata))
    with pytest.raises(Refusal, match=r"copies/run\.json"):
        resume(folder)
    shutil.copy(folder / "copies" / "run.json", folder)
    assert result_of(resume(folder)) == runs["finished"].expected


def test_checks_hold_with_only_the_checkpoints_left(runs):
    folder = runs["stopped"].fresh()
    for name in ("journal", "export"):
        shutil.rmtree(folder / name)
    (folder / "metrics.jsonl").unlink()
    with pytest.raises(Refusal, match=r"runtime\.seed"):
        resume(folder, "runtime.seed=1")


def test_an_edited_file_of_the_export_is_kept(runs, warned):
    folder = runs["stopped"].fresh()
    (folder / "export" / "config.json").write_text("mine")
    assert result_of(resume(folder)) == runs["stopped"].expected
    assert [file.read_text() for file in folder.glob("superseded-*/export/*")] == ["mine"]
    assert "export/config.json" in warned()


@pytest.mark.parametrize("step", ["advantage", "export.ppo_policy"])
def test_a_directory_that_is_removed_in_mid_run_stays_removed(runs, step):
    folder = runs["stopped"].fresh()

    def remove(schedule, planned):
        if planned.id == step and schedule.episode == 5:
            schedule.loop.checkpointer.wait()
            shutil.rmtree(folder)

    with pytest.raises(RunFailed, match="removed or moved"):
        resume(folder, before_step=remove)
    assert not folder.exists()


@pytest.mark.parametrize("name", ["stopped", "first"])
def test_a_resume_on_a_disk_that_is_still_full_is_refused_at_any_write(runs, monkeypatch, name):
    folder, real_fsync = runs[name].fresh(), os.fsync
    left = [0]

    def fsync(descriptor):
        left[0] -= 1
        if left[0] < 0:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        real_fsync(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        for writes in range(0, 12, 3):
            left[0] = writes
            with pytest.raises(Refusal, match="disk is full"):
                resume(folder, "runtime.max_restarts=1")
    assert result_of(resume(folder)) == runs[name].expected


def test_a_mount_that_cannot_rename_folders_is_refused_at_the_start(tmp_path, monkeypatch):
    real_replace = os.replace

    def replace(source, target):
        if os.path.isdir(source) and str(source).startswith(str(tmp_path)):
            raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
        real_replace(source, target)

    monkeypatch.setattr(os, "replace", replace)
    with pytest.raises(Refusal, match="cannot rename a folder"):
        run(tmp_path)
    assert not list(tmp_path.glob("*.partial"))
