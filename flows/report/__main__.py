"""Write each run's report.html and trace.json, and print its hardware diagnosis. Of several runs, say which is best."""

import argparse
from pathlib import Path

from flows.launch.arguments import run_command
from flows.process.errors import printable
from flows.report.history import History
from flows.report.page import write_report
from flows.report.side_by_side import SideBySide
from flows.store.directory import RunDirectory


def main() -> None:
    parser = argparse.ArgumentParser("python -m flows.report", "%(prog)s [-h] RUN_DIR [OTHER_RUN_DIR ...]", __doc__)
    parser.add_argument("run_dir", metavar="RUN_DIR", help="a run, or a folder of runs, such as a sweep's")
    parser.add_argument("other", metavar="OTHER_RUN_DIR", nargs="?", help="the last one's report gets the comparison")
    arguments, more = parser.parse_known_args()
    if flags := [word for word in more if word.startswith("-")]:
        parser.error(f"unrecognized arguments: {' '.join(flags)}")
    paths = [path for path in (arguments.run_dir, arguments.other, *more) if path is not None]
    runs = [History(directory) for path in paths for directory in _runs_in(path)]
    comparison = SideBySide(runs) if len(runs) > 1 else None
    if comparison:
        comparison.require_something_in_common()
    lines = [str(comparison), ""] if comparison else []
    for name, run in comparison.runs.items() if comparison else [("", runs[0])]:
        lines += [f"{name}:"] if name else []
        lines += run.stragglers.in_words()
        lines += [f"Wrote {write_report(run, comparison if run is runs[-1] else None)} and trace.json beside it.", ""]
    print(printable("\n".join(lines).strip()))


def _runs_in(path: str) -> list[RunDirectory]:
    directory = RunDirectory(path)
    inside = [] if directory.exists else [RunDirectory(folder) for folder in sorted(Path(path).glob("*/"))]
    return [run for run in inside if run.exists] or [directory]


if __name__ == "__main__":
    run_command(main)
