import time
from pathlib import Path

import psutil
import pytest

from flows.store.directory import RunDirectory
from tests.support.namespaces import Hosts

pytestmark = pytest.mark.long


def kinds(run):
    return [(diagnosis.kind, diagnosis.hosts, diagnosis.rank) for diagnosis in run.stragglers.diagnoses()]


def test_a_run_completes_across_two_hosts_with_their_own_addresses(tmp_path):
    """The trainers span both hosts, and the weights reach the sampler by a broadcast between worker groups."""
    settings = ["+experiment=tiny", f"runtime.output_dir={tmp_path}/run", "models.ppo_policy.zero_stage=3"]
    settings += ["models.ppo_policy.num_gpu=2", "models.ppo_value.num_gpu=2"]
    with Hosts(2) as hosts:
        hosts.start_ray(cpus=1)
        with hosts.rota("ppo", *settings, log=tmp_path / "log") as command:
            assert command.status() == 0, command.output
    run = RunDirectory(tmp_path / "run")
    updates = [step for step in run.steps.read() if step["stage"] == "policy_update"]
    assert [sorted(rank["host"] for rank in step["ranks"]) for step in updates] == [hosts.addresses] * 3
    assert all(row["logprob_gap"] < 1e-4 for row in run.metrics.read())
    assert (run.export / "config.json").exists()


def test_a_runs_report_names_the_host_that_loses_packets(hosts, train, supervised, tmp_path):
    hosts.lose(2, percent=3)
    run, output = train(tmp_path / "run", *supervised(3))
    assert kinds(run) == [("slow_link", (hosts.addresses[2],), None)]
    words = f"The link of {hosts.addresses[2]} loses packets. TCP retransmissions: {hosts.addresses[2]} "
    assert output.count(words) == 1
    assert words in (run.directory.path / "report.html").read_text()


def test_a_rank_that_is_slowed_is_a_slow_device(train, supervised, tmp_path):
    def process_of_rank_1():
        for process in psutil.Process().children(recursive=True):
            output = Path(f"/proc/{process.pid}/fd/1").resolve()
            if output.is_relative_to(tmp_path) and output.name.endswith("rank1.log"):
                return process

    def throttle(command):
        """Stops the process for three quarters of the time, as a processor that is too hot does."""
        command.until_it_says("episode 1/")
        process = command.until(process_of_rank_1, "rank 1 had started")
        while "episode 6/" not in command.output and command.process.exit_status() is None:
            process.suspend()
            time.sleep(0.03)
            process.resume()
            time.sleep(0.01)

    run, output = train(tmp_path / "run", *supervised(3), meanwhile=throttle)
    assert kinds(run) == [("slow_device", (run.times[0].places[1].host,), 1)]
    assert output.count("Fault: slow device. Rank 1 of policy") == 1


def test_uneven_lengths_alone_are_uneven_data(train, supervised, tmp_path):
    run, _ = train(tmp_path / "run", *supervised(3, uneven=True))
    assert kinds(run) == [("uneven_data", (), None)]


@pytest.mark.parametrize("seed", range(10))
def test_a_healthy_run_has_no_fault(train, supervised, tmp_path, seed):
    ranks = 2 + seed % 2
    if seed < 6:
        settings = [*supervised(ranks), f"models.policy.zero_stage={[0, 2, 3][seed // 2]}"]
    else:
        models = ("policy", "reference", "reward", "value", "ppo_policy", "ppo_value")
        settings = ["+experiment=tiny", *(f"models.{name}.num_gpu={ranks}" for name in models)]
        settings += ["runtime.sample_per_episode=48", "runtime.train_global_batch_size=24", "runtime.offload=never"]
    run, output = train(tmp_path / "run", *settings, f"runtime.seed={seed}", "runtime.num_episode=10")
    assert [diagnosis for diagnosis in run.stragglers.diagnoses() if diagnosis.fault] == []
    assert run.stragglers.all_clear().startswith("No fault: in 10 episodes")
    assert "Fault" not in output
