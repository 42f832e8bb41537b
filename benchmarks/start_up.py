"""How soon a run begins, beside a bare import of its libraries: `python -m benchmarks.start_up`.

Each figure is the median of three, from the start of Python. One run of each comes first and is not counted: it makes
Prefect's database, downloads and checks the models, and fills the file cache.
"""

import compileall
import signal
import subprocess
import sys
import tempfile
import time
from statistics import median

from benchmarks.compare import ROOT
from flows.store.directory import RunDirectory

REPEATS = 3
# transformers imports almost nothing until a model's class is asked for. `tiny`'s model is a Llama.
BARE = "import torch, deepspeed; from transformers import AutoTokenizer, LlamaForCausalLM"
PACKAGES_ONLY = "import torch, deepspeed, transformers"
CHECKED = "Starting the workers."


def import_seconds(statement: str) -> float:
    """Return the time until the import has ended. Python's exit does not count."""
    began = time.time()
    command = [sys.executable, "-c", f"{statement}; import time; print(time.time())"]
    return float(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()[-1]) - began


def start(experiment: str, folder: str) -> "subprocess.Popen[str]":
    command = [sys.executable, "-u", "-m", "flows.train", f"+experiment={experiment}", f"runtime.output_dir={folder}"]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, cwd=ROOT)


def first_stage_seconds(experiment: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        began, run = time.time(), start(experiment, folder)
        output = run.communicate()[0]
        if run.returncode:
            sys.exit(output[-4000:])
        return float(min(step["start"] for step in RunDirectory(folder).steps.read() if step["kind"] == "run")) - began


def checking_seconds(experiment: str) -> float:
    """Return the time until the run is accepted, and stop it there."""
    with tempfile.TemporaryDirectory() as folder:
        began, run, output = time.time(), start(experiment, folder), ""
        assert run.stdout
        for line in run.stdout:
            output += line
            if CHECKED in line:
                seconds = time.time() - began
                run.send_signal(signal.SIGTERM)
                run.communicate()
                return seconds
        sys.exit(output[-4000:])


def in_words(seconds: tuple[float, ...]) -> str:
    return f"{median(seconds):.1f} s ({min(seconds):.1f} to {max(seconds):.1f})"


def main() -> None:
    for package in ("conf", "flows", "stages"):  # as an installation does, since Python may be told not to
        compileall.compile_dir(ROOT / package, quiet=1)
    # The four alternate, so that a machine whose speed drifts favours none.
    first, *counted = (
        (
            import_seconds(BARE),
            import_seconds(PACKAGES_ONLY),
            first_stage_seconds("tiny"),
            checking_seconds("sentiment"),
        )
        for _ in range(1 + REPEATS)
    )
    bare, packages_only, tiny, demo = zip(*counted, strict=True)
    print(f"`{BARE}`: {in_words(bare)}")
    print(f"`{PACKAGES_ONLY}`, which loads no model's code: {in_words(packages_only)}")
    print(f"tiny's first stage: {in_words(tiny)}, {median(tiny) / median(bare):.2f} times the first import (target 2)")
    print(f"the demo's checks: {in_words(demo)}; in the run that is not counted, {first[-1]:.1f} s")


if __name__ == "__main__":
    main()
