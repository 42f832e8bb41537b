"""TRL's PPO on the demo's settings, with its critic's explained variance in each episode.

Run in TRL's environment: `PYTHONPATH=. .venv-trl-1.12.0/bin/python -m benchmarks.trl_critic [KEY=VALUE ...]`.
"""

import inspect
import json
import sys
import tempfile
from typing import Any

import torch
from transformers import PrinterCallback, set_seed
from trl.experimental.ppo import ppo_trainer

from benchmarks.trl_run import ppo
from conf.load import load_config

whiten = ppo_trainer.masked_whiten


def measure_and_whiten(advantages: torch.Tensor, mask: torch.Tensor, **options: Any) -> Any:
    """TRL logs no explained variance, so it is taken from `train`'s variables, where they are about to be whitened."""
    episode = inspect.stack()[1].frame.f_locals
    figures = {
        "reward_mean": episode["scores"].mean(),
        "value_mean": episode["values"][mask].mean(),
        "value_explained_variance": 1 - advantages[mask].var() / episode["returns"][mask].var(),
    }
    print(json.dumps({name: round(float(value), 3) for name, value in figures.items()}), flush=True)
    return whiten(advantages, mask, **options)


def main() -> None:
    config = load_config(["+experiment=sentiment", *sys.argv[1:]])
    ppo_trainer.masked_whiten = measure_and_whiten
    set_seed(config.runtime.seed)
    with tempfile.TemporaryDirectory() as folder:
        trainer = ppo(config, folder, config.runtime.train_micro_batch_size)
        trainer.lr_scheduler.lr_lambdas = [lambda _: 1.0] * len(trainer.lr_scheduler.lr_lambdas)  # as Rota's
        trainer.remove_callback(PrinterCallback)
        trainer.train()


if __name__ == "__main__":
    main()
