"""The share of an episode that matrix products take: `python -m benchmarks.products [EXPERIMENT [KEY=VALUE ...]]`.

torch's profiler times the operators of the last episode. It slows what lies between them, so the whole is the time of
the same episode in a second run, without the profiler.
"""

import gzip
import json
import sys
import tempfile
from collections import Counter
from pathlib import Path

from benchmarks.compare import EPISODES, run_rota

PRODUCTS = {"aten::mm", "aten::addmm", "aten::addmm_", "aten::bmm", "aten::baddbmm", "mkldnn::_linear_pointwise"}
SHOWN = 10


def own_seconds(trace: Path) -> Counter[str]:
    """Return each operator's time, without that of the operators that it calls."""
    events = json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    events = [event for event in events if event.get("cat") == "cpu_op"]
    seconds: Counter[str] = Counter()
    callers: list[dict[str, float]] = []
    for event in sorted(events, key=lambda event: (event["tid"], event["ts"], -event["dur"])):
        while callers and (callers[-1]["tid"] != event["tid"] or event["ts"] >= callers[-1]["end"]):
            callers.pop()
        seconds[event["name"]] += event["dur"] / 1e6
        if callers:
            seconds[str(callers[-1]["name"])] -= event["dur"] / 1e6
        callers.append(event | {"end": event["ts"] + event["dur"]})
    return seconds


def measure(experiment: str, *overrides: str) -> None:
    settings = [f"runtime.num_episode={EPISODES}", *overrides]
    with tempfile.TemporaryDirectory() as folder:
        whole = run_rota(experiment, folder, *settings)[0].episodes[-1]["seconds"]
        run_rota(experiment, folder, *settings, f"profile.episodes=[{EPISODES}]")
        by_stage: dict[str, Counter[str]] = {}
        for trace in sorted(Path(folder).glob(f"*/profiles/train-{EPISODES}.*")):
            by_stage.setdefault(trace.name.split(".")[1], Counter()).update(own_seconds(trace))
    seconds = sum(by_stage.values(), Counter[str]())
    products = sum(seconds[name] for name in PRODUCTS)
    print(f"{experiment}: products take {products:.2f} s of {whole:.2f} s, {products / whole:.0%} (target 85%)")
    for stage, of_stage in by_stage.items():
        print(f"  {stage}: {sum(of_stage[name] for name in PRODUCTS):.2f} s of {of_stage.total():.2f} s in operators")
    for name, taken in seconds.most_common(SHOWN):
        print(f"  {taken / whole:6.1%}  {name}")
    print(f"  {1 - seconds.total() / whole:6.1%}  outside torch's operators", flush=True)


if __name__ == "__main__":
    for arguments in [sys.argv[1:]] if sys.argv[1:] else [["bench_ppo"], ["bench_grpo"]]:
        measure(*arguments)
