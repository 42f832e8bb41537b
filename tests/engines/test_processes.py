"""What shows only in a whole process: its memory, its sockets, and how it is started."""

import os
import re
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from stages.backends.sglang.server import free_port
from stages.distributed.offload import release_memory
from stages.distributed.process_group import open_store
from tests.engines.support import WorkerGroup, make, save_model, train

MODEL = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 12}
MODEL_MB = 12 * 512 * (3 * 2048 + 3 * 512) * 4 / 2**20
ROOT = Path(__file__).parents[2]


def memory_mb(name):
    return int(re.search(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def test_a_store_listens_on_its_host_alone():
    port = open_store("127.0.0.1")
    listening = [found.laddr for found in psutil.Process().net_connections() if found.status == "LISTEN"]
    assert [address.ip for address in listening if address.port == port] == ["127.0.0.1"]


@pytest.mark.usefixtures("alone")
def test_offload_to_disk_frees_memory_and_writes_only_what_changed(tmp_path):
    trainer = make("trainer", save_model(tmp_path, **MODEL))
    release_memory("cpu")
    before = memory_mb("VmRSS")
    trainer.offload(["weights", "optimizer"])
    assert before - memory_mb("VmRSS") > 0.95 * 3 * MODEL_MB
    written = {file: file.stat().st_mtime_ns for file in trainer.rank_context.scratch.iterdir()}
    trainer.onload(["weights", "optimizer"])
    trainer.offload(["weights", "optimizer"])
    assert [file.stat().st_mtime_ns for file in written] == list(written.values())
    trainer.close()
    assert len(written) == 2
    assert not any(file.exists() for file in written)


def peaks(path, folder, **settings):
    """In MB above what the process held before each piece of work."""
    train(make("trainer", **settings))  # imports are not what is measured
    found = {}

    def measure(name, work):
        release_memory("cpu")
        Path("/proc/self/clear_refs").write_text("5")
        before, result = memory_mb("VmRSS"), work()
        found[name] = memory_mb("VmHWM") - before
        return result

    frozen = measure("frozen", lambda: make("frozen", path, runtime={"bucket_mb": 8}, **settings))
    trainer = measure("trainer", lambda: make("trainer", path, runtime={"bucket_mb": 8}, **settings))
    measure("sync", lambda: frozen.receive_weights(trainer.weight_buckets(), 1))
    measure("export", lambda: trainer.export(folder / "export"))
    measure("save", lambda: trainer.save(folder / "checkpoint")())
    trainer.export(folder / "export")  # a collective, after which every rank's files are there
    measure("restore", lambda: trainer.restore(folder / "checkpoint"))
    return found


@pytest.mark.long
@pytest.mark.parametrize("settings", [{"zero_stage": 3}, {"tensor_model_parallel_size": 2}], ids=str)
def test_no_rank_ever_holds_the_whole_model(tmp_path, settings):
    worker_group = WorkerGroup(2)
    try:
        ranks = worker_group.run(peaks, save_model(tmp_path / "model", **MODEL), tmp_path, **settings)
    finally:
        worker_group.close()
    print(ranks)
    for found in ranks:
        assert found["frozen"] < 0.75 * MODEL_MB
        assert found["trainer"] < 3 * MODEL_MB  # unsharded: the weights and two moments
        # Beside its half of the weights.
        assert max(found[name] for name in ("sync", "export", "save", "restore")) < 0.4 * MODEL_MB


@pytest.mark.long
def test_a_worker_group_under_torchrun(tmp_path):
    (tmp_path / "script.py").write_text("""
from os import environ as env
from stages.distributed.process_group import join_process_group
from stages.backends.sglang.server import free_port
from tests.engines.support import make, train
join_process_group(env["MASTER_ADDR"], int(env["MASTER_PORT"]), int(env["RANK"]), int(env["WORLD_SIZE"]), "cpu", 60)
assert train(make("trainer", zero_stage=2)).sums["rows"] == 7
""")
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command = [sys.executable, "-m", "torch.distributed.run", *options, tmp_path / "script.py"]
    subprocess.run(command, env={**os.environ, "PYTHONPATH": str(ROOT)}, check=True, timeout=300)
