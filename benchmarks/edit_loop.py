"""How long it takes to see an edited reward's scores: `python -m benchmarks.edit_loop [watch] [rescore]`.

`watch` is the time from saving the file to the last line of scores under `flows.trial --watch`.
`rescore` is the time of the whole command `flows.rescore` on 1,000 stored samples.
"""

import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.support import in_process

MODEL, ROUNDS = "HuggingFaceTB/SmolLM2-135M-Instruct", 5
REWARD = "def score(prompt, response, row):\n    return {offset} + len(set(response.split())) / 1000\n"


def watch(folder: Path) -> None:
    reward = folder / "watched.py"
    reward.write_text(REWARD.format(offset=0))
    settings = [f"models.policy.path={MODEL}", f"models.reward.function={reward}:score", "workflow=grpo"]
    settings += ["runtime.data_path=builtin:products_train", "data.as_chat=true", "sampling.max_new_tokens=64"]
    command, began = [sys.executable, "-m", "flows.trial", "--watch", *settings], time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as trial:

        def next_mean() -> float:
            assert trial.stdout
            found = (re.match(r"Scored: 16 of 16 samples, with a mean of (.*)\.", line) for line in trial.stdout)
            return float(next(filter(None, found))[1])

        try:
            next_mean()
            print(f"The first trial, from the command's start: {time.perf_counter() - began:.1f} s")
            seconds = []
            for offset in range(1, ROUNDS + 1):
                time.sleep(1)
                began = time.perf_counter()
                reward.write_text(REWARD.format(offset=offset))
                assert int(next_mean()) == offset, "these are not the edited reward's scores"
                seconds.append(time.perf_counter() - began)
        finally:
            trial.send_signal(signal.SIGINT)
    report("From an edit to its scores", seconds)


def rescore(folder: Path) -> None:
    reward = folder / "rescored.py"
    reward.write_text(REWARD.format(offset=0))
    sizes = ["runtime.num_episode=25", "runtime.sample_per_episode=40", "runtime.train_global_batch_size=40"]
    settings = ["workflow=grpo", "algorithm.kl_coef=0", "runtime.eval_data_path=null", "sampling.max_new_tokens=64"]
    settings += ["runtime.offload=never", "runtime.save_episode_interval=25"]
    run = in_process.run(folder / "run", *sizes, *settings, f"models.reward.function={reward}:score")
    reward.write_text(REWARD.format(offset=1))
    seconds = []
    for _ in range(ROUNDS):
        began = time.perf_counter()
        printed = subprocess.check_output([sys.executable, "-m", "flows.rescore", run.path], text=True)
        seconds.append(time.perf_counter() - began)
        assert "Scores that change: 1000." in printed, printed
    report("Rescoring 1,000 samples", seconds)


def report(what: str, seconds: list[float]) -> None:
    print(f"{what}: {statistics.median(seconds):.2f} s ({', '.join(f'{value:.2f}' for value in seconds)})")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for name in sys.argv[1:] or ("watch", "rescore"):
            {"watch": watch, "rescore": rescore}[name](Path(folder))


if __name__ == "__main__":
    main()
