"""What real sites have: a proxy, Ray jobs, an autoscaler, a hub login, and modules named like Rota's."""

import json
import os
import socketserver
import tempfile
import threading
from copy import deepcopy
from pathlib import Path
from unittest import mock

import pytest

from conf.schema import ClusterConfig
from flows import Refusal, launch, load_config
from flows.cluster.autoscaler import FIRST_REPORT_S, can_grow
from flows.cluster.connect import EMBEDDED, adopt_ray_address, joined_cluster
from flows.cluster.devices import apply_network
from flows.launch.arguments import run_command
from flows.process.environment import home_for_ray, keep_off_the_proxy
from flows.process.errors import RunFailed
from flows.store.directory import RunDirectory
from stages.backends.sglang.server import free_port
from tests.support.in_process import tiny
from tests.support.processes import BIN, Command, rota

pytestmark = pytest.mark.slow

NO_PROXY = dict.fromkeys(("no_proxy", "NO_PROXY"))


@pytest.mark.long
def test_tiny_sends_nothing_to_the_sites_proxy(alone, tmp_path):
    requests = []

    class Proxy(socketserver.StreamRequestHandler):
        def handle(self):
            requests.append(self.rfile.readline())

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        names = ("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY")
        env = {**alone[1]["env"], **NO_PROXY, **dict.fromkeys(names, f"http://127.0.0.1:{proxy.server_address[1]}")}
        with rota("ppo", "+experiment=tiny", log=tmp_path / "log", env=env, cwd=tmp_path) as run:
            status = run.status()
        proxy.shutdown()
    assert (status, requests) == (0, []), run.output


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({}, None),
        ({"HTTP_PROXY": "http://proxy", "NO_PROXY": ".corp, localhost"}, ".corp,localhost,127.0.0.1,::1"),
        ({"all_proxy": "http://proxy", "no_proxy": "*"}, "*"),
    ],
)
def test_the_sites_own_exceptions_from_its_proxy_stay(before, after):
    with mock.patch.dict(os.environ, before, clear=True):
        keep_off_the_proxy()
        assert os.environ.get("no_proxy") == after


@pytest.mark.parametrize(
    ("variable", "setting", "address"),
    [
        ("head:6379", None, "auto"),
        ("head:6379", "other:1", "other:1"),
        ("http://head:8265", None, None),
        ("local", None, None),
    ],
)
def test_ray_address_counts_where_it_names_a_head_and_no_setting_does(monkeypatch, variable, setting, address):
    monkeypatch.setenv("RAY_ADDRESS", variable)
    cluster = ClusterConfig(setting)
    adopt_ray_address(cluster)
    assert cluster.address == address


def test_a_ray_job_may_not_keep_its_run_in_rays_copy_of_its_files(tmp_path):
    with pytest.raises(Refusal, match="Ray's temporary copy"):
        launch(tiny(tmp_path / "runtime_resources" / "working_dir_files" / "_ray_pkg_0" / "outputs"))


def test_launch_leaves_its_argument_untouched(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RAY_ADDRESS", "no-port")
    config = load_config(["+experiment=tiny"])
    before = deepcopy(config)
    with pytest.raises(Refusal, match="RAY_ADDRESS is 'no-port'"):
        launch(config)
    assert config == before


@pytest.mark.long
def test_launch_makes_a_run_each_time_on_the_cluster_in_ray_address(cluster, server, monkeypatch, tmp_path):
    import ray

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RAY_ADDRESS", cluster.address)
    with joined_cluster(ClusterConfig(cluster.address)):
        groups = len(ray.util.placement_group_table())
    config = load_config(["+experiment=tiny", "workflow=evaluate"])
    first, second = launch(config), launch(config)
    assert first != second
    assert [len(RunDirectory(path).metrics.read()) for path in (first, second)] == [1, 1]
    with joined_cluster(ClusterConfig(cluster.address)):
        assert len(ray.util.placement_group_table()) == groups + 2


@pytest.mark.long
def test_the_hubs_login_reaches_a_joined_cluster_and_no_file(cluster, server, tmp_path):
    token, endpoint = "hf_" + "stored0nlyHere" * 2, f"http://127.0.0.1:{free_port()}"
    (tmp_path / "token").write_text(token)
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "hub.py").write_text(
        "import huggingface_hub as hub\n"
        "def reward(prompt, response, row):\n"
        f"    logged_in = hub.get_token()[::-1] == '{token[::-1]}'\n"
        f"    return logged_in and hub.constants.HF_HUB_OFFLINE and hub.constants.ENDPOINT == '{endpoint}'\n"
    )
    env = {"HF_TOKEN": None, "HF_TOKEN_PATH": str(tmp_path / "token"), "HF_ENDPOINT": endpoint, "HF_HUB_OFFLINE": "1"}
    settings = ["+experiment=tiny", f"cluster.address={cluster.address}", f"runtime.output_dir={tmp_path}/run"]
    settings += [f"models.reward.function={tmp_path}/code/hub.py:reward", "models.reward.num_cpu=1"]
    with rota("evaluate", *settings, log=tmp_path / "log", env=env) as run:
        assert run.status() == 0, run.output
    assert RunDirectory(tmp_path / "run").metrics.read()[0]["eval_reward_mean"] == 1
    folders = (tmp_path / "run", cluster.folder, Path(os.environ["PREFECT_HOME"]))
    files = [file for folder in folders for file in folder.rglob("*") if file.is_file()]
    assert [file for file in files if token.encode() in file.read_bytes()] == []


def test_a_cluster_that_was_started_by_hand_does_not_grow(cluster):
    settings = ClusterConfig(cluster.address)
    with joined_cluster(settings):
        assert not can_grow(settings, FIRST_REPORT_S)


@pytest.mark.long
@pytest.mark.parametrize("version", [1, 2])
def test_an_autoscaler_is_asked_for_nodes_and_waited_for(server, tmp_path, version):
    """Ray's own autoscaler, with its provider whose nodes are local processes."""
    from ray.autoscaler._private.fake_multi_node.node_provider import FAKE_HEAD_NODE_ID

    port = free_port()
    worker = {"resources": {"CPU": 2, "object_store_memory": 10**8}, "node_config": {}, "min_workers": 0}
    scaling = {
        "cluster_name": "test",
        "max_workers": 1,
        "idle_timeout_minutes": 5,
        "upscaling_speed": 1,
        "provider": {
            "type": "external",  # as `fake_multinode`, it would need a file of defaults that Ray's wheel lacks
            "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
            "launch_multiple": True,
            "gcs_address": f"127.0.0.1:{port}",
            "use_node_id_as_ip": True,
            "disable_node_updaters": True,
            "disable_launch_config_check": True,
        },
        "head_node_type": "ray.head.default",
        "available_node_types": {
            "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
            "worker": {**worker, "max_workers": 1},
        },
        **{name: {} for name in ("auth", "file_mounts")},
        **{f"{name}_commands": [] for name in ("initialization", "setup", "head_setup", "worker_setup")},
        **{name: [] for name in ("head_start_ray_commands", "worker_start_ray_commands", "cluster_synced_files")},
    }
    (tmp_path / "scaling.json").write_text(json.dumps(scaling))
    start = [BIN / "ray", "start", "--head", "--block", f"--port={port}", "--num-cpus=0", "--include-dashboard=false"]
    start += ["--object-store-memory=100000000", f"--autoscaling-config={tmp_path}/scaling.json"]
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        env = {**EMBEDDED, **home_for_ray(tmp_path / "home"), "RAY_TMPDIR": folder, "RAY_FAKE_CLUSTER": "1"}
        env["HF_HOME"] = os.environ.get("HF_HOME", str(Path.home() / ".cache" / "huggingface"))
        if version == 2:
            env |= {"RAY_enable_autoscaler_v2": "1", "RAY_NODE_TYPE_NAME": "ray.head.default"}
            env |= dict.fromkeys(("RAY_CLOUD_INSTANCE_ID", "RAY_OVERRIDE_NODE_ID_FOR_TESTING"), FAKE_HEAD_NODE_ID)
        with Command(start, tmp_path / "ray.log", env) as head:
            head.until_it_says("Ray runtime started")
            settings = ["+experiment=tiny", f"cluster.address=127.0.0.1:{port}"]
            with rota("evaluate", *settings, log=tmp_path / "log", cwd=tmp_path) as run:
                assert run.status() == 0, run.output
                assert "Asking the autoscaler for 1 CPU slot" in run.output
            too_many = ["models.policy.num_gpu=8", "cluster.scale_timeout_s=2", "cluster.placement_timeout_s=2"]
            with rota("evaluate", *settings, *too_many, log=tmp_path / "log", cwd=tmp_path) as run:
                assert run.status() == 2, run.output
                assert "The autoscaler has not added enough" in run.output


def users_own_modules(folder):
    (folder / "stages").mkdir()
    for file in ("conf.py", "stages/__init__.py"):
        (folder / file).write_text("raise RuntimeError('this module is not for Rota')\n")


def test_a_users_conf_and_stages_in_the_working_directory_break_no_command(tmp_path):
    users_own_modules(tmp_path)
    with rota("data", "+experiment=tiny", log=tmp_path / "log", cwd=tmp_path) as command:
        assert command.status() == 0, command.output


@pytest.mark.long
def test_nor_do_they_break_workers_or_reward_processes(server, tmp_path):
    users_own_modules(tmp_path)
    reward = ["models.reward.function=length", "models.reward.call.args.target=5", "models.reward.num_cpu=1"]
    with rota("evaluate", "+experiment=tiny", *reward, log=tmp_path / "log", cwd=tmp_path) as command:
        assert command.status() == 0, command.output


@mock.patch.dict(os.environ)
def test_only_a_job_on_one_node_does_without_the_tcpxo_folder(tmp_path):
    network = load_config(["network=tcpxo", f"network.library_dir={tmp_path}/absent"]).network
    apply_network(network, single_node=True)
    assert os.environ["NCCL_NET_PLUGIN"] == "none"
    with pytest.raises(Refusal, match="profile_script failed"):
        apply_network(network, single_node=False)


def test_an_errors_text_cannot_steer_the_terminal(capsys):
    def fail():
        raise RunFailed("the reward choked on '\x1b[2J\x9b'")

    with pytest.raises(SystemExit):
        run_command(fail)
    assert capsys.readouterr().err == "the reward choked on '\\x1b[2J\\x9b'\n"
