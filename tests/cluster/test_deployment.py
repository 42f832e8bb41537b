"""Rota away from its checkout: its dependencies, under a Prefect worker, on Kubernetes and under Slurm."""

import ast
import os
import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions

import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from conf.load import load_config, options
from flows.store.directory import RunDirectory
from tests.support.processes import BIN, ROOT, Command, wait_for

pytestmark = pytest.mark.slow

PACKAGES = ("conf", "flows", "stages")


def test_the_teams_file_has_a_deployment_for_each_experiment():
    deployments = yaml.safe_load((ROOT / "deployments" / "prefect.yaml").read_text())["deployments"]
    assert {entry["name"]: entry.get("parameters") for entry in deployments} == {
        "resume": {"run_dir": ""},
        "fork": {"run_dir": "", "new_dir": ""},
        "recipe": None,
        **{name: {"experiment": name} for name in options("experiment")},
    }


def test_the_declared_dependencies_are_those_that_are_imported():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    files = [file for package in PACKAGES for file in (ROOT / package).rglob("*.py")]
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_text()))]
    modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    modules += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    outside = {module.split(".")[0] for module in modules} - {*sys.stdlib_module_names, *PACKAGES}
    providers = packages_distributions()
    imported = {canonicalize_name(providers.get(module, [module])[0]) for module in outside}
    imported.add("plotly")  # the viewer serves that package's JavaScript, and has no need to import it
    required = {canonicalize_name(Requirement(line).name) for line in project["dependencies"]}
    extras = [line for name, lines in project["optional-dependencies"].items() if name != "dev" for line in lines]
    assert imported - {canonicalize_name(Requirement(line).name) for line in extras} == required
    optional = [line for extra, lines in project["optional-dependencies"].items() if extra != "dev" for line in lines]
    declared = required | {canonicalize_name(Requirement(line).name) for line in optional}
    assert imported | {"sglang"} == declared  # SGLang runs as a server


def test_the_rayjobs_command_plans_for_the_gpus_that_its_cluster_may_have():
    job = yaml.safe_load((ROOT / "deployments" / "kuberay" / "rayjob.yaml").read_text())["spec"]
    (group,) = job["rayClusterSpec"]["workerGroupSpecs"]
    gpus = int(group["template"]["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"])
    config = load_config(job["entrypoint"].split()[3:])
    assert (config.cluster.device, config.models["policy"].num_gpu) == ("cuda", group["maxReplicas"] * gpus)
    container = group["template"]["spec"]["containers"][0]
    assert "IPC_LOCK" in container["securityContext"]["capabilities"]["add"]
    assert any(name.startswith("rdma/") for name in container["resources"]["limits"])
    assert config.network.env["NCCL_NET"] == "IB", "or NCCL would fall back to TCP in silence"
    assert f"ray=={job['rayClusterSpec']['rayVersion']}" in (ROOT / "deployments" / "constraints-gpu.txt").read_text()


@pytest.mark.long
def test_prefect_deploy_and_a_process_worker_run_tiny(server, tmp_path):
    env = {"PREFECT_API_URL": f"{server.url}/api", "PATH": f"{BIN}:{os.environ['PATH']}"}
    env["PREFECT_API_AUTH_STRING"] = server.password
    file = yaml.safe_load((ROOT / "deployments" / "prefect.yaml").read_text())
    # Under a name of its own, since `flows.serve` would also pick up runs of `tiny` on this server.
    file["deployments"] = [{**entry, "name": "team-tiny"} for entry in file["deployments"] if entry["name"] == "tiny"]
    (tmp_path / "prefect.yaml").write_text(yaml.safe_dump(file))
    for arguments in (["work-pool", "create", "rota", "--type", "process"], ["deploy", "--all", "--no-prompt"]):
        with Command([BIN / "prefect", *arguments], tmp_path / "log", env, tmp_path) as command:
            assert command.status() == 0, command.output
    deployment = server.get("/deployments/name/rota/team-tiny")
    parameters = {"runs_folder": str(tmp_path), "output_dir": "relative/run"}  # the worker deletes its own folder
    run = server.post(f"/deployments/{deployment['id']}/create_flow_run", parameters=parameters)
    with Command(
        [BIN / "prefect", "worker", "start", "--pool", "rota", "--run-once"], tmp_path / "log", env, tmp_path
    ) as worker:
        assert worker.status() == 0, worker.output
    assert server.state(run["id"])["type"] == "COMPLETED", worker.output
    assert len(RunDirectory(tmp_path / "relative" / "run").metrics.read()) == 3


@pytest.mark.long
def test_the_slurm_script_resumes_after_a_requeue(tmp_path):
    if not shutil.which("sinfo") or subprocess.run(["timeout", "5", "sinfo"], capture_output=True).returncode:
        pytest.skip("no Slurm cluster answers: see tests/support/with_slurm.sh")
    directory = RunDirectory(tmp_path / "run")
    (tmp_path / "local").mkdir()
    env = {
        **os.environ,
        "ROTA_LOCAL_DIR": str(tmp_path / "local"),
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
    assert list((tmp_path / "local").iterdir()) == [], "both attempts tidied up"
    assert "Resuming from" in (tmp_path / f"slurm-{job}.out").read_text()
