"""Check and time Rota's engines on this machine's GPU.

The exit status is 0 if no check failed, 1 if one did, and 2 if there is no GPU to check.
"""

import argparse
import sys
import time
from contextlib import closing
from importlib.util import find_spec

from gpu_check.checks import CHECKS, REQUIRED, Check

MINUTES = 7.5  # the rest of 8 is for ending the last process


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m gpu_check", description=__doc__)
    parser.add_argument("--only", action="append", metavar="TEXT", help="run the checks whose name has this text")
    parser.add_argument("--minutes", type=float, default=MINUTES, help="the time for all checks (default: %(default)s)")
    args = parser.parse_args()
    for text in args.only or []:
        if not any(text.lower() in check.name.lower() for check in CHECKS):
            parser.error(f"no check has '{text}' in its name. They are: {'; '.join(check.name for check in CHECKS)}")
    if not 0 < args.minutes <= 1440:
        parser.error("--minutes must be above 0, and at most a day's 1440")
    checks = [check for check in CHECKS if any(text.lower() in check.name.lower() for text in args.only or [""])]
    missing = [package for package in REQUIRED if not find_spec(package)]
    if missing:
        print(f"gpu-check cannot run: {sys.executable} has no {' or '.join(missing)}.", file=sys.stderr)
        return 2
    try:
        return run(checks, args.minutes)
    except KeyboardInterrupt:
        return 130


def run(checks: list[Check], minutes: float) -> int:
    # These import NumPy, which a Python without the required packages may lack too.
    from gpu_check.machine import Unusable, find_machine
    from gpu_check.runner import CheckRunner, render

    start = time.monotonic()
    try:
        machine = find_machine()
    except Unusable as reason:
        print(f"gpu-check cannot run: {reason}", file=sys.stderr)
        return 2
    results = []
    with closing(CheckRunner(machine, deadline=start + minutes * 60)) as runner:
        for number, check in enumerate(checks, 1):
            print(f"[{number}/{len(checks)}] {check.name}", file=sys.stderr, flush=True)
            results.append(runner.run(check))
    print(render(machine, results, time.monotonic() - start))
    return int(any(result.status == "FAILED" for result in results))


if __name__ == "__main__":
    sys.exit(main())
