"""Writes a run's report.html and trace.json, and prints its verdicts. With a second run, compares it to the first."""

import argparse

from flows.launch.arguments import run_command
from flows.process.errors import printable
from flows.report.compare import compare
from flows.report.history import History
from flows.report.page import write_report
from flows.store.directory import RunDirectory


def main() -> None:
    parser = argparse.ArgumentParser("python -m flows.report", description=__doc__)
    parser.add_argument("run_dir", metavar="RUN_DIR")
    parser.add_argument("other", metavar="OTHER_RUN_DIR", nargs="?", help="its report gets the comparison")
    arguments = parser.parse_args()
    runs = [History(RunDirectory(path)) for path in (arguments.run_dir, arguments.other) if path is not None]
    comparison = compare(*runs) if len(runs) > 1 else None
    lines = [str(comparison), ""] if comparison else []
    for run in runs:
        lines += [f"{run.directory.path.name}:"] if comparison else []
        lines += run.stragglers.in_words()
        lines += [f"Wrote {write_report(run, comparison if run is runs[-1] else None)} and trace.json beside it.", ""]
    print(printable("\n".join(lines).strip()))


if __name__ == "__main__":
    run_command(main)
