"""The user's code in the run directory: what is copied with it, and that none of it is ever lost."""

import os
import shutil
import subprocess
import sys

import pytest

from conf.errors import Refusal
from conf.load import load_config
from flows.store import code_files
from flows.store.code import Shipment
from flows.store.directory import RunDirectory
from tests.runs.test_outages import SMALL
from tests.support.in_process import resume, run

REWARD = """
from pathlib import Path

def score(prompt, response, row):
    return float((Path(__file__).parent / "tables" / "bonus.txt").read_text())
"""


@pytest.fixture
def mine(tmp_path):
    (tmp_path / "mine" / "tables").mkdir(parents=True)
    (tmp_path / "mine" / "rw.py").write_text(REWARD)
    (tmp_path / "mine" / "tables" / "bonus.txt").write_text("3")
    return tmp_path / "mine"


def ship(folder, *functions):
    directory = RunDirectory(folder)
    config = load_config([f"+models.f{number}.function={function}" for number, function in enumerate(functions)])
    shipment = Shipment(config, directory)
    shipment.ship()
    return shipment.references


def copied(folder):
    return sorted(
        str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file() and not file.is_symlink()
    )


@pytest.mark.slow
def test_a_reward_reads_its_data_and_its_last_copy_goes_on(tmp_path, mine):
    folder = tmp_path / "run"
    run(folder, *SMALL, "runtime.num_episode=1", f"models.reward.function={mine}/rw.py:score")
    shutil.rmtree(mine)
    with pytest.raises(Refusal, match="is gone") as refusal:
        resume(folder, "runtime.num_episode=2")
    override = str(refusal.value).rpartition(": ")[2]
    assert override == f"models.reward.function={folder}/code/files-0/rw.py:score"
    assert [row["reward_mean"] for row in resume(folder, "runtime.num_episode=2", override).metrics.read()] == [3, 3]
    assert (folder / "code" / "files-0" / "rw.py").read_text() == REWARD


def test_an_edit_of_the_copy_is_refused_and_one_of_the_original_is_copied(tmp_path, mine):
    folder, copy = tmp_path / "run", tmp_path / "run" / "code" / "files-0" / "rw.py"
    ship(folder, f"{mine}/rw.py:score")
    (mine / "rw.py").write_text(f"# newer{REWARD}")
    ship(folder, f"{mine}/rw.py:score")
    assert copy.read_text() == f"# newer{REWARD}"
    assert [file.read_text() for file in folder.glob("superseded-*/code/files-0/*")] == [REWARD]
    copy.write_text("# edited")
    with pytest.raises(Refusal, match=r"files-0/rw\.py' has changed"):
        ship(folder, f"{mine}/rw.py:score")
    assert copy.read_text() == "# edited"


def test_a_copy_in_use_is_not_overwritten_by_another_folder(tmp_path, mine):
    folder = tmp_path / "run"
    (copy,) = ship(folder, f"{mine}/rw.py:score").values()
    (mine / "rw.py").write_text("# another")
    assert list(ship(folder, copy, f"{mine}/rw.py:other").values()) == [f"{folder}/code/files-1/rw.py:other"]
    assert (folder / "code" / "files-0" / "rw.py").read_text() == REWARD


def test_what_is_too_large_or_hidden_is_linked_and_never_written_through(tmp_path, mine, monkeypatch, warned):
    folder = mine / "outputs" / "run"
    (mine / ".env").write_text("KEY=secret")
    (mine / "rw.py").write_text(f"import dotenv{REWARD}")
    (mine / "tables" / "large.bin").write_bytes(bytes(100))
    for _ in range(2):
        monkeypatch.setattr(code_files, "MOST_BYTES", 50)
        ship(folder, f"{mine}/rw.py:score")
        home = folder / "code" / "files-0"
        assert copied(home) == ["rw.py"]
        assert [(home / name).read_text() for name in ("tables/bonus.txt", ".env")] == ["3", "KEY=secret"]
        assert "only if its node sees that folder: tables." in warned()
        monkeypatch.undo()
        ship(folder, f"{mine}/rw.py:score")
        assert copied(home) == ["rw.py", "tables/bonus.txt", "tables/large.bin"]
    assert copied(mine / "tables") == ["bonus.txt", "large.bin"]


def litter(folder):
    """What a working folder holds beside the code."""
    for name in (".env", "prefect.db", "prefect.db-wal", "slurm-7.out", "logs/a.txt", "credentials.json", "id_rsa"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("private")
    (folder / "tables" / "debug.log").write_text("private")
    (folder / "notes.txt").write_text("unrelated")
    (folder / "deploy.py").write_text("unrelated = True")


@pytest.mark.parametrize("reference", ["{folder}/plain.py:score", "plain:score"])
def test_of_a_working_folder_only_what_the_code_imports_is_taken(tmp_path, mine, monkeypatch, reference):
    litter(mine)
    (mine / "plain.py").write_text("from helper import bonus\ndef score(prompt, response, row): return bonus()")
    (mine / "helper.py").write_text("def bonus():\n    import parts.deep\n    return parts.deep.BONUS")
    (mine / "parts").mkdir()
    (mine / "parts" / "deep.py").write_text("from last import BONUS")
    (mine / "last.py").write_text("BONUS = 5")
    monkeypatch.syspath_prepend(mine)
    ship(tmp_path / "run", reference.format(folder=mine))
    (home,) = [file.parent for file in (tmp_path / "run" / "code").rglob("plain.py")]
    assert sorted(os.listdir(home)) == ["helper.py", "last.py", "parts", "plain.py"]
    shutil.rmtree(mine)
    assert subprocess.check_output([sys.executable, "-c", "import plain; print(plain.bonus())"], cwd=home) == b"5\n"


def test_code_that_opens_files_beside_it_finds_them_and_no_private_one_is_stored(tmp_path, mine):
    litter(mine)
    (mine / "other.py").write_text("from pathlib import Path\nWORDS = list(Path(__file__).parent.glob('*.words'))")
    (mine / "rude.words").write_text("")
    (mine / "tables" / "1.out").write_text("what a program should print")
    ship(tmp_path / "run", f"{mine}/rw.py:score", f"{mine}/other.py:score")
    home = tmp_path / "run" / "code" / "files-0"
    assert copied(home) == ["other.py", "rude.words", "rw.py", "tables/1.out", "tables/bonus.txt"]
    assert sorted(entry.name for entry in home.rglob("*") if entry.is_symlink()) == ["deploy.py", "notes.txt"]


def test_a_folder_that_the_code_no_longer_names_gives_way_to_a_link(tmp_path, mine, warned):
    ship(tmp_path / "run", f"{mine}/rw.py:score")
    (mine / "rw.py").write_text(REWARD.replace('"tables"', 'row["folder"]'))
    ship(tmp_path / "run", f"{mine}/rw.py:score")
    assert (tmp_path / "run" / "code" / "files-0" / "tables").readlink() == mine / "tables"
    assert warned() == ""


def test_code_that_imports_by_a_computed_name_gets_every_module(tmp_path, mine):
    (mine / "picking.py").write_text("import importlib\ndef score(p, r, row): importlib.import_module(row['task'])")
    ship(tmp_path / "run", f"{mine}/picking.py:score")
    assert copied(tmp_path / "run" / "code" / "files-0") == ["picking.py", "rw.py", "tables/bonus.txt"]


def test_a_package_travels_with_its_data(tmp_path, mine, monkeypatch):
    (mine / "__init__.py").touch()
    (mine / "prefect.db").touch()
    monkeypatch.syspath_prepend(tmp_path)
    ship(tmp_path / "run", "mine.rw:score")
    assert copied(tmp_path / "run" / "code") == ["mine/__init__.py", "mine/rw.py", "mine/tables/bonus.txt"]
