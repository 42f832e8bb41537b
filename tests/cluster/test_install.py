"""A plain install, with the newest releases that pyproject.toml allows, runs outside the checkout."""

import shutil
import subprocess
import sys

import pytest

from tests.support.processes import ROOT, Command

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

SHIPPED = ("conf", "flows", "stages", "pyproject.toml", "README.md", "LICENSE")


def call(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture
def repository(tmp_path):
    """A git repository with the working tree's package."""
    folder = tmp_path / "repository"
    folder.mkdir()
    for name in SHIPPED:
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(ROOT / name, folder)
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "The working tree"]):
        call(*git, *arguments)
    return folder


@pytest.fixture
def environment(tmp_path):
    folder = tmp_path / "venv"
    call(sys.executable, "-m", "venv", folder)
    yield folder
    shutil.rmtree(folder)  # it takes gigabytes, and pytest keeps the folders of three runs


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_new_environment_runs_tiny_beside_a_users_own_conf_folder(tmp_path, repository, environment, source):
    package = f"git+file://{repository}"
    if source == "wheel":
        call(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", repository)
        (package,) = tmp_path.glob("dist/*.whl")
    python = environment / "bin" / "python"
    (torch,) = (line for line in (ROOT / "constraints.txt").read_text().splitlines() if line.startswith("torch=="))
    call(python, "-m", "pip", "install", "--quiet", "--no-compile", torch, package)
    shutil.rmtree(repository)

    (tmp_path / "conf").mkdir()
    (tmp_path / "conf" / "__init__.py").touch()
    command = [python, "-m", "flows.ppo", "+experiment=tiny"]
    if source == "wheel":
        command[:3] = [environment / "bin" / "rota", "ppo"]
        assert "calculator" in subprocess.check_output([command[0], "recipe", "--help"], cwd=tmp_path, text=True)
    with Command(command, tmp_path / "log", {"PYTHONPATH": None, "PYTHONDONTWRITEBYTECODE": None}, tmp_path) as run:
        assert run.status() == 0, run.output
    (directory,) = tmp_path.glob("outputs/tiny-*")
    assert (directory / "export" / "model.safetensors").is_file()
    assert (directory / "report.html").is_file()
