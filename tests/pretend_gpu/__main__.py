"""Run a command, and every process that it starts, on the pretend GPU. The status is 1 if any of them had a fault."""

import argparse
import signal
import subprocess
import sys
import tempfile

from tests.pretend_gpu.machine import PretendMachine


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.pretend_gpu", description=__doc__)
    parser.add_argument("--gpus", type=int, default=PretendMachine.gpus)
    parser.add_argument("--memory-gib", type=float, default=PretendMachine.memory_gib, help="of each GPU")
    parser.add_argument("--capability", default=PretendMachine.capability, help="such as 7.5 for a T4")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="a leading `python` means this interpreter")
    args = parser.parse_args()
    if not args.command:
        parser.error("name a command, such as: python -m gpu_check")
    if args.command[0] == "python":
        args.command[0] = sys.executable
    with tempfile.TemporaryDirectory() as folder:
        machine = PretendMachine(f"{folder}/faults", args.gpus, args.memory_gib, args.capability)
        process = subprocess.Popen(args.command, env=machine.environment())
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the terminal sends it to the command too
        signal.signal(signal.SIGTERM, lambda number, _: process.send_signal(number))
        status = process.wait()
        faults = machine.faults()
    for fault in dict.fromkeys(faults):
        print(f"The pretend GPU saw a fault: {fault}", file=sys.stderr)
    return status or int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
