"""These settings are the sizes, intervals and places of a run, under ChatLearn's names."""

from dataclasses import dataclass
from typing import Any

from conf.schema.lm_eval import benchmark_task
from conf.schema.setting import ConfigSection, changeable, setting


@dataclass
class RuntimeConfig(ConfigSection):
    exp_name: str = changeable("run", "The run's name in the UI and in the default `output_dir`.")
    output_dir: str | None = changeable(None, "The run directory. Default: a new folder under `outputs/`.")
    seed: int = setting(0, "Seeds data order, sampling, and new heads and adapters.", at_least=0)
    data_path: Any = changeable(None, "Training data: a file, folder, glob or hub name, or a list.")
    eval_data_path: Any = changeable(None, "Held-out data, in the same forms.")
    eval_sets: dict[str, Any] = changeable({}, "From names to further held-out sets, each a path or `lm_eval:TASK`.")

    num_episode: int = changeable(100, "Passes through the workflow.", at_least=1)
    num_data_epochs: float | None = changeable(
        None, "Passes over the training data. It decides `num_episode`, rounded up.", above=0
    )
    sample_per_episode: int = setting(32, "Samples (not prompts) in an episode. A pair is one sample.", at_least=1)
    num_training_epoch: int = setting(1, "Passes over an episode's samples.", at_least=1)
    train_global_batch_size: int | None = setting(None, "Samples per optimizer step. Default: all.", at_least=1)
    train_micro_batch_size: int = changeable(8, "The most samples per rank and pass.", at_least=1)
    generation_batch_size: int = changeable(32, "The most samples per inference call.", at_least=1)
    max_tokens_per_pass: int = changeable(
        8192, "The most tokens per rank and pass; a longer sample goes alone.", at_least=1
    )
    chunk_size: int = changeable(
        128, "The most samples in a chunk, the unit that is journalled and streamed.", at_least=1
    )
    max_staleness: int = setting(0, "Episodes that the rollout runs ahead of learning, on its own slots.", at_least=0)
    refill: bool = setting(False, "Dynamic sampling: replace the groups that are tied, cut or filtered out.")
    max_rounds: int | None = setting(
        None, "The most rounds of sampling in an episode. Default: 10 times those of the longest response.", at_least=1
    )

    colocation: Any = changeable([], "Groups of models that share slots, each `a,b,c` or a list.")
    offload: str = changeable("auto", "When idle parts leave a slot.", choices=("auto", "always", "never"))
    offload_to: str = changeable(
        "auto",
        "Where idle parts go. `auto` is pinned host memory on CUDA and disk on a CPU.",
        choices=("auto", "host", "disk"),
    )
    image_cache_gb: float = changeable(
        16.0, "The disk that a frozen vision tower's outputs may take in the run directory, in GiB.", at_least=0
    )
    scratch_dir: str | None = changeable(
        None, "A node-local folder for offloaded parts and the data's embedded images. Default: the temporary folder."
    )
    weight_sync: str = changeable(
        "auto",
        "`auto` shares, hands off or broadcasts weights; `copy` never shares; `disk` goes through the run directory.",
        choices=("auto", "copy", "disk"),
    )
    bucket_mb: float = changeable(512.0, "The size of a bucket in sync, checkpoint and export.", above=0)
    fast_paths: bool = changeable(True, "Pack rows, share their common starts and skip those with no gradient.")

    eval_episode_interval: int = changeable(
        10, "Episodes between evaluations; the last is evaluated too. 0 is never.", at_least=0
    )
    eval_at_start: bool = changeable(True, "Evaluate the untrained model too.")
    save_episode_interval: int = changeable(
        50, "Episodes between checkpoints. The last episode is always saved.", at_least=1
    )
    save_minutes: float | None = changeable(None, "Also save when this long has passed.", above=0)
    keep_checkpoints: int = changeable(2, "How many of the newest checkpoints stay.", at_least=1)
    keep_best: bool = changeable(True, "Also save and keep the best evaluation's checkpoint.")
    export_best: bool = changeable(False, "Export the best checkpoint, not the last episode's weights.")

    step_timeout_s: float = changeable(3600.0, "The deadline of one step.", above=0)
    start_timeout_s: float = changeable(3600.0, "The deadline for loading one model.", above=0)
    max_restarts: int = changeable(3, "Restarts of lost workers within one episode.", at_least=0)
    allow_changes: bool = changeable(False, "Let a stored run go on with other settings. `flows.resume` sets it.")
    fork_from: str | None = setting(None, "The run that this one begins from. `flows.fork` sets it.")
    fork_episode: int | None = setting(
        None, "The episode that it begins after. Default: the newest checkpoint's.", at_least=1
    )

    @property
    def benchmarks(self) -> dict[str, Any]:
        """Return those of `eval_sets` that are tasks of lm-eval."""
        return {name: source for name, source in self.eval_sets.items() if benchmark_task(source) is not None}

    @property
    def sets_of_rows(self) -> dict[str, Any]:
        """Return those of `eval_sets` that are read as data, and go through the workflow's own stages."""
        return {name: source for name, source in self.eval_sets.items() if benchmark_task(source) is None}
