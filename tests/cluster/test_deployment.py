"""Rota away from its checkout: as a wheel, from git, under a Prefect worker, and under Slurm."""

import os
import shutil
import subprocess
import sys
import sysconfig

import pytest
import yaml

from conf.load import options
from flows.store.directory import RunDirectory
from tests.support.processes import BIN, ROOT, Command, wait_for


def test_the_teams_file_has_a_deployment_for_each_experiment():
    deployments = yaml.safe_load((ROOT / "deployments" / "prefect.yaml").read_text())["deployments"]
    assert {entry["name"]: entry.get("parameters") for entry in deployments} == {
        "resume": None,
        **{name: {"experiment": name} for name in options("experiment")},
    }


def installed(source, folder):
    """A new environment with Rota from `source`. It borrows this one's libraries, but not its link to the checkout."""
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    python = folder / "bin" / "python"
    subprocess.run([python, "-m", "pip", "install", "--quiet", "--no-deps", source], check=True, capture_output=True)
    (next(folder.glob("lib/*/site-packages")) / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    return python


@pytest.mark.long
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_package_runs_beside_a_users_own_conf_folder(tmp_path, source):
    if source == "wheel":
        subprocess.run(["git", "clone", "--quiet", ROOT, tmp_path / "clone"], check=True)
        subprocess.run(
            [sys.executable, "-m", "build", "-o", tmp_path / "dist", tmp_path / "clone"],
            check=True,
            capture_output=True,
        )
        shutil.rmtree(tmp_path / "clone")
    python = installed(next(tmp_path.glob("dist/*.whl"), f"git+file://{ROOT}"), tmp_path / "venv")
    (tmp_path / "conf").mkdir()
    with Command(
        [python, "-m", "flows.ppo", "+experiment=tiny"], tmp_path / "log", {"PYTHONPATH": None}, tmp_path
    ) as run:
        assert run.status() == 0, run.output
    (directory,) = tmp_path.glob("outputs/tiny-*")
    assert (directory / "export" / "model.safetensors").is_file()
    assert (directory / "report.html").is_file()


@pytest.mark.long
def test_prefect_deploy_and_a_process_worker_run_tiny(server, tmp_path):
    env = {"PREFECT_API_URL": f"{server.url}/api", "PATH": f"{BIN}:{os.environ['PATH']}"}
    file = yaml.safe_load((ROOT / "deployments" / "prefect.yaml").read_text())
    # Under a name of its own, since `flows.serve` would also pick up runs of `tiny` on this server.
    file["deployments"] = [{**entry, "name": "team-tiny"} for entry in file["deployments"] if entry["name"] == "tiny"]
    (tmp_path / "prefect.yaml").write_text(yaml.safe_dump(file))
    for arguments in (["work-pool", "create", "rota", "--type", "process"], ["deploy", "--all", "--no-prompt"]):
        with Command([BIN / "prefect", *arguments], tmp_path / "log", env, tmp_path) as command:
            assert command.status() == 0, command.output
    deployment = server.get("/deployments/name/rota/team-tiny")
    run = server.post(f"/deployments/{deployment['id']}/create_flow_run", parameters={"runs_folder": str(tmp_path)})
    with Command(
        [BIN / "prefect", "worker", "start", "--pool", "rota", "--run-once"], tmp_path / "log", env, tmp_path
    ) as worker:
        assert worker.status() == 0, worker.output
    assert server.state(run["id"])["type"] == "COMPLETED", worker.output
    assert len(RunDirectory(tmp_path / f"tiny-{run['id']}").metrics.read()) == 3


@pytest.mark.long
def test_the_slurm_script_resumes_after_a_requeue(tmp_path):
    if not shutil.which("sinfo") or subprocess.run(["timeout", "5", "sinfo"], capture_output=True).returncode:
        pytest.skip("no Slurm cluster answers: see tests/support/with_slurm.sh")
    directory = RunDirectory(tmp_path / "run")
    env = {
        **os.environ,
        "ROTA_PYTHON": sys.executable,
        "ROTA_OUTPUT_DIR": str(directory.path),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",
    }
    script = [ROOT / "deployments" / "slurm" / "rota.sbatch", "flows.ppo", "+experiment=tiny", "runtime.num_episode=12"]
    job = subprocess.check_output(
        ["sbatch", "--parsable", "--nodes=1", *script], cwd=tmp_path, env=env, text=True
    ).strip()

    def state():
        return subprocess.check_output(["squeue", "-h", "-t", "all", "-j", job, "-o", "%T"], text=True).strip()

    try:
        wait_for(lambda: len(directory.metrics.read()) >= 3 or state() == "FAILED", "the third episode")
        subprocess.run(["scontrol", "requeue", job], check=True)
        wait_for(lambda: state() == "PENDING", "the requeue")
        assert len(directory.metrics.read()) < 12
        subprocess.run(["scontrol", "update", f"job={job}", "StartTime=now"], check=True)
        wait_for(lambda: state() in ("COMPLETED", "FAILED"), "the job's end", 400)
        assert state() == "COMPLETED", (tmp_path / f"slurm-{job}.out").read_text()
    finally:
        subprocess.run(["scancel", job], capture_output=True)
    assert [row["episode"] for row in directory.metrics.read()] == list(range(1, 13))
    assert "Resuming from" in (tmp_path / f"slurm-{job}.out").read_text()
