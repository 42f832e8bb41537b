"""`rota` as pip writes it: a script in another folder than the current one."""

import os
import subprocess
import sys
import tomllib

import pytest

from tests.support.processes import ROOT


@pytest.fixture
def rota(tmp_path):
    module, function = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]["rota"].split(":")
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "rota").write_text(f"import sys\nfrom {module} import {function}\nsys.exit({function}())\n")

    def call(*arguments, flags=()):
        command, env = [sys.executable, *flags, "bin/rota", *arguments], os.environ | {"PYTHONPATH": str(ROOT)}
        return subprocess.Popen(command, cwd=tmp_path, env=env, text=True, stdout=-1, stderr=-1)

    return call


def test_help_has_a_line_for_each_command_and_imports_nothing_heavy(rota):
    listing, imports = rota("--help", flags=["-X", "importtime"]).communicate()
    lines = dict(line.split(maxsplit=1) for line in listing.splitlines() if line.startswith("  "))
    assert {"grpo", "plan", "recipe", "view"} <= set(lines)
    assert not {"command", "launch"} & set(lines)
    imported = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert imported & {"flows", "torch", "ray", "prefect", "transformers", "datasets"} == {"flows"}


def test_an_unknown_command_gets_a_suggestion(rota):
    process = rota("online-dpo")
    assert "Did you mean 'online_dpo'?" in process.communicate()[1]
    assert process.returncode == 2


def test_the_command_is_this_process_and_imports_from_the_current_folder(rota, tmp_path):
    """A console script does not have that folder on its path: moin issue 698, prompt-toolkit issue 26."""
    (tmp_path / "mine.py").write_text("import os, sys\nprint(os.getpid(), sys.argv[-1], flush=True)\nos._exit(7)\n")
    reward = ["models.reward.path=null", "models.reward.function=mine:score"]
    process = rota("plan", "+experiment=tiny", *reward, "runtime.exp_name=a b")
    assert (process.communicate()[0], process.returncode) == (f"{process.pid} runtime.exp_name=a b\n", 7)
