import json

import pytest

from conf.errors import Refusal
from tests.support.processes import rota

pytestmark = pytest.mark.slow


def test_the_doctor_finds_two_healthy_nodes_well(cluster, tmp_path):
    settings = [f"cluster.address={cluster.address}", "doctor.format=json", "network=roce"]
    with rota("doctor", *settings, log=tmp_path / "log", cwd=tmp_path) as doctor:
        assert doctor.status() == 0, doctor.output
    found = json.loads(doctor.output[doctor.output.index("{\n") :])
    assert found["healthy"]
    assert [node["sees_run_directory"] for node in found["nodes"]] == [True, True]
    assert [slot["variables"]["NCCL_IB_TC"] for slot in found["slots"].values()] == ["106", "106"]
    assert [link["gb_per_s"] > 0 for link in found["links"]] == [True]
    assert {(line["collective"], line["wrong"]) for line in found["collectives"]} == {
        (name, 0) for name in ("all_reduce", "all_gather", "reduce_scatter", "broadcast")
    }
    assert [file.name for file in tmp_path.iterdir()] == ["log"]


def test_the_doctor_refuses_a_cluster_that_is_not_there(tmp_path):
    with rota("doctor", "cluster=32x8", log=tmp_path / "log", cwd=tmp_path) as doctor:
        assert doctor.status() == 2
    assert "256 GPUs; available" in doctor.output


@pytest.mark.long
def test_the_doctor_checks_an_experiments_slots_on_the_embedded_cluster(tmp_path):
    settings = ["+experiment=tiny", "models.ppo_policy.num_gpu=3"]
    with rota("doctor", *settings, log=tmp_path / "log", cwd=tmp_path) as doctor:
        assert doctor.status() == 0, doctor.output
    assert all(words in doctor.output for words in ("3 CPU slots on 1 node", "busbw (GB/s)", "No fault found."))


@pytest.mark.long
def test_a_run_can_ask_the_doctor_first(on_cluster, tmp_path):
    settings = ["doctor.before_run=true", "runtime.num_episode=1", "models.ppo_policy.num_gpu=2"]
    with pytest.raises(Refusal, match=r"(?s)Fault: no start.*network\.profile_script failed"):
        on_cluster(tmp_path, *settings, f"network.profile_script={tmp_path}/absent.sh")
    assert len(on_cluster(tmp_path, *settings).metrics.read()) == 1
    found = json.loads((tmp_path / "doctor.json").read_text())
    assert (found["healthy"], len(found["slots"])) == (True, 2)
