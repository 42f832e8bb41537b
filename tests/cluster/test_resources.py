"""Slots: impossible requests, the order of ranks, and device numbers."""

import os
from unittest import mock

import pytest

from conf.schema import NetworkConfig
from flows import Refusal, load_config
from flows.cluster.connect import joined_cluster, with_sglang
from flows.cluster.devices import apply_network, claim_gpu, local_device
from flows.plan.hardware import plan_for
from flows.process.environment import environment
from flows.store.directory import RunDirectory
from tests.support.ray_cluster import RayCluster

pytestmark = pytest.mark.slow


def placement_groups(address):
    import ray

    with joined_cluster(load_config([f"cluster.address={address}"]).cluster):
        return [group for group in ray.util.placement_group_table().values() if group["state"] != "REMOVED"]


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["models.policy.num_gpu=64"], r"needs 64 CPU slots .*available: \d+"),
        (["cluster.device=cuda"], "needs 1 GPU .*available: 0"),
        (
            ["models.policy.num_gpu=6", "models.policy.tensor_model_parallel_size=6"],
            "needs 6 CPU slots on one node; available",
        ),
        (["models.reward.function=math", "models.reward.num_cpu=4"], "needs 4 CPUs on one node; available: 3"),
    ],
)
def test_an_impossible_request_is_refused_and_leaves_nothing_pending(cluster, on_cluster, tmp_path, overrides, words):
    """Rules out a placement group that waits for ever."""
    with pytest.raises(Refusal, match=words):
        on_cluster(tmp_path, *overrides)
    assert placement_groups(cluster.address) == []


def test_slots_that_others_hold_are_waited_for_only_so_long(cluster):
    from flows.cluster.pools import reserve

    config = load_config(["+experiment=tiny", f"cluster.address={cluster.address}", "models.policy.num_gpu=4"])
    with joined_cluster(config.cluster) as hardware:
        held = reserve(plan_for(config, hardware), 30)
        with pytest.raises(Refusal, match=r"needs 4 CPUs; available after 1 s: \d CPUs"):
            reserve(plan_for(config, hardware), 1)
        held["shared-0"].release()
    assert placement_groups(cluster.address) == []


def test_no_cluster_at_the_address_is_refused(tmp_path):
    import socket

    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        config = load_config([f"cluster.address=127.0.0.1:{closed.getsockname()[1]}"])
        with pytest.raises(Refusal, match="No Ray cluster answers"), joined_cluster(config.cluster):
            pass


@pytest.mark.parametrize(
    ("visible", "assigned", "local"),
    [("4,6", "6", 1), ("5", "5", 0), (None, "3", 3), ("GPU-aa, GPU-bb", "GPU-bb", 1), ("MIG-1/2", "MIG-1/2", 0)],
)
def test_device_numbers_are_local(visible, assigned, local):
    """Rules out taking Ray's number for a GPU as CUDA's."""
    assert local_device(visible, assigned) == local


def test_a_worker_sees_only_its_own_gpu_unless_the_site_says_otherwise():
    with environment({"CUDA_VISIBLE_DEVICES": "4,6"}):
        with environment({"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}):
            assert claim_gpu("6") == 1
            with pytest.raises(Refusal, match="GPU 5"):
                claim_gpu("5")
        assert (claim_gpu("6"), os.environ["CUDA_VISIBLE_DEVICES"]) == (0, "6")


@pytest.mark.parametrize("single_node", [True, False])
@mock.patch.dict(os.environ)
def test_the_tcpxo_profile_is_sourced_and_one_node_does_without_the_plugin(tmp_path, single_node):
    (tmp_path / "nccl-env-profile.sh").write_text(
        'export NCCL_TUNER_CONFIG_PATH="$NCCL_LIB_DIR/tuner"\nexport NCCL_SOCKET_IFNAME=other\n'
    )
    network = load_config(["network=tcpxo", f"network.library_dir={tmp_path}"]).network
    apply_network(network, single_node)
    assert os.environ["NCCL_TUNER_CONFIG_PATH"] == f"{tmp_path}/tuner"
    assert os.environ["NCCL_SOCKET_IFNAME"] == "enp0s12"
    assert os.environ.get("NCCL_NET_PLUGIN") == ("none" if single_node else None)
    with pytest.raises(Refusal, match="profile_script failed"):
        apply_network(NetworkConfig(profile_script=str(tmp_path / "absent.sh")), single_node)


def test_a_profile_reaches_the_workers_of_the_cluster(on_cluster, tmp_path):
    (tmp_path / "env.py").write_text(
        "import os\n"
        "def reward(prompt, response, row):\n"
        f"    first = os.environ['LD_LIBRARY_PATH'].split(':')[0] == '{tmp_path}'\n"
        "    return first and os.environ['NCCL_IB_TC'] == '106'\n"
    )
    reward = [f"models.reward.function={tmp_path}/env.py:reward", "models.reward.num_cpu=1"]
    directory = on_cluster(
        tmp_path / "run", "workflow=evaluate", "network=roce", f"network.library_dir={tmp_path}", *reward
    )
    assert directory.metrics.read()[0]["eval_reward_mean"] == 1


@pytest.mark.long
def test_llama70b_is_placed_on_4_nodes_of_8_logical_gpus(tmp_path):
    """Rules out a host or device that is guessed from a rank. The actors have no torch: 32 copies would not fit."""
    from dataclasses import replace

    from flows.cluster.worker_groups import RayWorkerGroups

    class WithoutTorch(RayWorkerGroups):
        def _slot_config(self, worker_group, rank):
            return replace(super()._slot_config(worker_group, rank), libraries=())

        def _worker_config(self, worker_group, rank):
            return replace(super()._worker_config(worker_group, rank), uses_torch=False)

        def wait_until_ready(self):
            self.start(config, tmp_path)
            (self.settled,) = (
                [call.future.result(300).value for call in calls] for calls in self._configuring.values()
            )

    with RayCluster() as nodes:
        for _ in range(4):
            nodes.add_node(cpus=8, gpus=8)
        config = load_config(["+experiment=llama70b", f"cluster.address={nodes.address}"])
        with joined_cluster(config.cluster) as hardware, RunDirectory(tmp_path).locked():
            with environment({"ROTA_SGLANG_PYTHON": str(tmp_path / "absent")}):
                assert with_sglang(hardware, config).sglang[None].is_misnamed
            workers = WithoutTorch(plan_for(config, hardware), config)
            workers.wait_until_ready()
            locations = workers._pools["shared-0"].locations
            workers.close()
    assert hardware.nodes == (8, 8, 8, 8)
    assert [location.gpu for location in locations] == [str(gpu) for gpu in range(8)] * 4
    assert [len({location.node for location in locations[start : start + 8]}) for start in range(0, 32, 8)] == [1] * 4
    assert [identity.local_device for identity in workers.settled] == [0] * 32
    assert len({identity.pid for identity in workers.settled}) == 32
