"""Writes a run's report.html."""

import argparse

from flows.command import run_command
from flows.report.page import write_report
from flows.store.directory import RunDirectory


def main() -> None:
    parser = argparse.ArgumentParser("python -m flows.report", description=__doc__)
    parser.add_argument("run_dir", metavar="RUN_DIR")
    directory = RunDirectory(parser.parse_args().run_dir)
    directory.require()
    print(f"Wrote {write_report(directory)}")


if __name__ == "__main__":
    run_command(main)
