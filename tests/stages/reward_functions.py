"""A user's file of rewards, for test_rewards.py."""

import os
import re
import subprocess
from pathlib import Path


def obey(prompt, response, row, scale=1):
    """Does what the response says."""
    print("output of a reward does not disturb its answer")
    if response == "spin":
        helper = subprocess.Popen(["sleep", "600"])
        Path(row["pids"]).write_text(f"{os.getpid()} {helper.pid}")
        re.fullmatch(r"(a+)+b", "a" * 200)  # in C, holding the interpreter's lock
    if response == "detach":
        command = "setsid env -i sleep 600 > /dev/null & echo $!"  # an orphan, in a session of its own
        Path(row["pids"]).write_bytes(subprocess.run(command, shell=True, stdout=subprocess.PIPE).stdout)
        return 0
    if response == "fork":
        if child := os.fork():
            os.waitpid(child, 0)
            return 5
        raise ValueError("in the child")
    if response == "crash":
        os._exit(7)
    if response == "pid":
        return os.getpid()
    odd = {"none": None, "nan": float("nan"), "inf": float("inf"), "text": "1"}
    return odd[response] if response in odd else scale * row["bonus"] / int(response)


async def awaited(prompt, response, row):
    return len(prompt)


def takes_one(response):
    return 0
