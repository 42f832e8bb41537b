"""The sizes, intervals and places of a run. The names are ChatLearn's."""

from dataclasses import dataclass
from typing import Any

from conf.schema.setting import ConfigSection, setting


@dataclass
class RuntimeConfig(ConfigSection):
    exp_name: str = setting("run", "The run's name in the UI and in the default `output_dir`.", changeable=True)
    output_dir: str | None = setting(
        None, "The run directory. Default: a new folder under `outputs/`.", changeable=True
    )
    seed: int = setting(0, "Seeds data order, sampling, and new heads and adapters.", at_least=0)
    data_path: Any = setting(None, "Training data: a file, folder, glob or hub name, or a list.", changeable=True)
    eval_data_path: Any = setting(None, "Held-out data, in the same forms.", changeable=True)
    eval_sets: dict[str, Any] = setting({}, "From names to further held-out sets, each as a path.", changeable=True)

    num_episode: int = setting(100, "Passes through the workflow.", at_least=1, changeable=True)
    num_data_epochs: float | None = setting(
        None, "Passes over the training data. It decides `num_episode`, rounded up.", above=0, changeable=True
    )
    sample_per_episode: int = setting(32, "Samples (not prompts) in an episode. A pair is one sample.", at_least=1)
    num_training_epoch: int = setting(1, "Passes over an episode's samples.", at_least=1)
    train_global_batch_size: int | None = setting(None, "Samples per optimizer step. Default: all.", at_least=1)
    train_micro_batch_size: int = setting(8, "The most samples per rank and pass.", at_least=1, changeable=True)
    generation_batch_size: int = setting(32, "The most samples per inference call.", at_least=1, changeable=True)
    max_tokens_per_pass: int = setting(
        8192, "The most tokens per rank and pass; a longer sample goes alone.", at_least=1, changeable=True
    )
    chunk_size: int = setting(
        128, "The most samples in a chunk, the unit that is journalled and streamed.", at_least=1, changeable=True
    )
    max_staleness: int = setting(0, "Episodes that the rollout runs ahead of learning, on its own slots.", at_least=0)
    refill: bool = setting(False, "Sample further groups in place of those that are tied, cut or filtered out.")
    max_rounds: int | None = setting(
        None, "The most rounds of sampling in an episode. Default: 10 times those of the longest response.", at_least=1
    )

    colocation: Any = setting([], "Groups of models that share slots, each `a,b,c` or a list.", changeable=True)
    offload: str = setting(
        "auto", "When idle parts leave a slot.", choices=("auto", "always", "never"), changeable=True
    )
    offload_to: str = setting(
        "auto",
        "Where they go. `auto` is pinned host memory on CUDA and disk on a CPU.",
        choices=("auto", "host", "disk"),
        changeable=True,
    )
    scratch_dir: str | None = setting(
        None, "A node-local folder for offloaded parts. Default: the temporary folder.", changeable=True
    )
    weight_sync: str = setting(
        "auto",
        "`auto` shares, hands off or broadcasts weights; `copy` never shares; `disk` goes through the run directory.",
        choices=("auto", "copy", "disk"),
        changeable=True,
    )
    bucket_mb: float = setting(512.0, "The size of a bucket in sync, checkpoint and export.", above=0, changeable=True)
    fast_paths: bool = setting(
        True, "Pack sequences and share prompts wherever a model's layers allow it.", changeable=True
    )

    eval_episode_interval: int = setting(
        10, "Episodes between evaluations; the last is evaluated too. 0 is never.", at_least=0, changeable=True
    )
    eval_at_start: bool = setting(True, "Evaluate the untrained model too.", changeable=True)
    save_episode_interval: int = setting(
        50, "Episodes between checkpoints. The last episode is always saved.", at_least=1, changeable=True
    )
    save_minutes: float | None = setting(None, "Also save when this long has passed.", above=0, changeable=True)
    keep_checkpoints: int = setting(2, "How many of the newest checkpoints stay.", at_least=1, changeable=True)
    keep_best: bool = setting(True, "Also save and keep the best evaluation's checkpoint.", changeable=True)
    export_best: bool = setting(False, "Export that checkpoint, not the last episode's weights.", changeable=True)

    step_timeout_s: float = setting(3600.0, "The deadline of one step.", above=0, changeable=True)
    start_timeout_s: float = setting(3600.0, "The deadline for loading one model.", above=0, changeable=True)
    max_restarts: int = setting(3, "Restarts of lost workers within one episode.", at_least=0, changeable=True)
    allow_changes: bool = setting(
        False, "Let a stored run go on with other settings. `flows.resume` sets it.", changeable=True
    )
    fork_from: str | None = setting(None, "The run that this one begins from. `flows.fork` sets it.")
    fork_episode: int | None = setting(None, "The checkpoint that it begins from. Default: the newest.", at_least=1)
