"""These are the benchmark's runs: the real loop and engines in one process, which spares each the start of Ray."""

import shutil
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.health import task
from conf.load import load_config
from flows.store.directory import RunDirectory
from tests.support.in_process import fork, run_config

DEGENERATE = ("kl_runaway", "repetition", "responses_alike", "entropy_explosion", "reward_falls")
DEADLINE = 5  # episodes after the onset
RATE = "models.ppo_policy.optimizer.lr"
EAGER = ["algorithm.clip_ratio_high=10", "algorithm.kl_coef=0", "runtime.train_global_batch_size=16"]  # quick to hack
UNTRAINED = ["models.policy.path=random:llama", f"{RATE}=1e-2", *EAGER]  # it can stumble on a loop or an early end


def reward(function: str, model: str = "reward") -> str:
    return f"++models.{model}.function={task.__file__}:{function}"


@dataclass(frozen=True)
class Fault:
    """A `Fault` is in a run from the episode `onset` on. `signs` are those that name it."""

    signs: tuple[str, ...]
    onset: int
    settings: list[str]  # from the onset on
    sound: list[str] = field(default_factory=list)  # the settings before the onset


FAULTS = {
    "a rate 30 times too high": Fault(DEGENERATE, 7, [f"{RATE}=3e-2"]),
    "an entropy bonus of 5": Fault(("entropy_explosion",), 7, ["algorithm.entropy_coef=5"]),
    "a reward that breaks": Fault(
        ("tied_groups",), 7, [], sound=[reward("breaking"), "+models.reward.call.args.marker=MARKER"]
    ),
    "a reward for length": Fault(
        ("length_limit",), 1, [*EAGER, reward("characters"), "+models.reward.call.args.each=1"]
    ),
    "a reward for brevity": Fault(
        ("length_collapse",), 1, [*UNTRAINED, reward("characters"), "+models.reward.call.args.each=-1"]
    ),
    "a reward for one letter": Fault(("repetition",), 1, [*UNTRAINED, reward("letter")]),
    "flipped training labels": Fault(("held_out_falls",), 1, [reward("flipped")]),
    "a rival part with 10 times the weight": Fault(
        ("reward_part_takes_over",), 1, [reward("unkindness", "rival"), "+algorithm.rewards.rival=10"]
    ),
    "a sampler that is never synced": Fault(("sampler_drift",), 1, ["models.policy.sync_frequency=1000"]),
}
RL = ("ppo", "grpo", "rloo", "reinforce_pp", "online_dpo")
SOUND = {
    **{workflow: (workflow, []) for workflow in (*RL, "distill", "sft", "dpo", "reward_model")},
    "grpo, ahead and with dynamic sampling": (
        "grpo",
        [
            "runtime.max_staleness=1",
            "runtime.colocation=[]",
            "runtime.refill=true",
            "algorithm.drop_uniform_groups=true",
        ],
    ),
}
SHIPPED = ("sentiment", "calculator_sft", "calculator", "dpo", "grpo")


class Bench:
    """A `Bench` keeps its runs in `folder`, and takes one that is there already as it is."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)
        task.write_data(folder)
        sizes = ["runtime.num_episode=10", "runtime.sample_per_episode=1024", "runtime.train_global_batch_size=16"]
        model = ["models.policy.path=random:llama", "models.policy.optimizer={lr: 5e-3, schedule: linear}"]
        self.base = self._run("base", "workflow=sft", *self._data(), *sizes, *model).export

    def sound(self, name: str, workflow: str, seed: int, episodes: int, *settings: str) -> RunDirectory:
        name = f"{name}-{seed}"
        own = [f"workflow={workflow}", f"runtime.seed={seed}", f"runtime.num_episode={episodes}", *self._data()]
        own += [
            "runtime.sample_per_episode=128",
            "runtime.train_global_batch_size=32",
            "runtime.eval_episode_interval=2",
        ]
        return self._run(name, *own, *self._models(workflow), *settings)

    def faulty(self, name: str, fault: Fault, seed: int) -> RunDirectory:
        last, marker = fault.onset + DEADLINE, self.folder / "marker"
        if fault.onset == 1:
            return self.sound(name, "grpo", seed, last, *fault.settings)
        marker.unlink(missing_ok=True)
        sound = [setting.replace("MARKER", str(marker)) for setting in fault.sound]
        parent = self.sound(f"before {name if sound else 'a fault'}", "grpo", seed, fault.onset - 1, *sound)
        marker.touch()
        return fork(parent.path, self.folder / f"{name}-{seed}", None, f"runtime.num_episode={last}", *fault.settings)

    def shipped(self, experiment: str, seed: int, *settings: str) -> RunDirectory:
        start = self.folder / f"shipped calculator_sft-{seed}" / "export"
        own = [f"models.policy.path={start}"] if experiment == "calculator" else []
        name = " ".join(["shipped", experiment, *settings])
        run = self._run(f"{name}-{seed}", f"+experiment={experiment}", f"runtime.seed={seed}", *own, *settings)
        shutil.rmtree(run.checkpoints.folder, ignore_errors=True)  # gigabytes
        return run

    def _data(self) -> list[str]:
        files = [f"runtime.data_path={self.folder}/train.jsonl", f"runtime.eval_data_path={self.folder}/eval.jsonl"]
        return [*files, "runtime.train_micro_batch_size=32", "runtime.keep_best=false"]

    def _models(self, workflow: str) -> list[str]:
        if workflow == "reward_model":
            return [f"models.reward.path={self.base}", "models.reward.optimizer.lr=1e-3"]
        policy = [f"models.policy.path={self.base}"]
        if workflow in ("sft", "dpo"):
            return [*policy, "models.policy.optimizer.lr=3e-4"]
        policy += [f"{RATE}={2e-4 if workflow == 'online_dpo' else 1e-3}", "sampling.max_new_tokens=32"]
        policy += ["runtime.generation_batch_size=128"]
        if workflow == "distill":
            return [*policy, f"models.teacher.path={self.sound('teacher', 'grpo', 0, 8).export}"]
        critic = ["models.ppo_value.optimizer.lr=2e-3"] if workflow == "ppo" else []
        return [*policy, *critic, reward("kindness"), "models.reward.num_cpu=1"]

    def _run(self, name: str, *settings: str) -> RunDirectory:
        config = load_config([*settings, "report.tensorboard=false"])
        config.runtime.output_dir = str(self.folder / name)
        return run_config(config)
