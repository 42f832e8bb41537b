"""Small tasks in Harbor's layout."""

DOCKERFILE = """# A comment.
FROM ubuntu:24.04
WORKDIR /app
ENV GREETING="hello there" \\
    OTHER=1
COPY numbers.txt data/
RUN echo scratch > junk.txt
"""
SETTINGS = """version = "1.0"
[metadata]
difficulty = "easy"
[verifier]
timeout_sec = 60.0
env = { EXPECTED = "/tests/expected.txt" }
[environment]
memory = "2G"
"""
TEST = """#!/bin/bash
[ -f tool.py ] && python3 tool.py
python3 -c 'import json' && [ ! -e junk.txt ] && [ "$GREETING" = "hello there" ] && cmp /app/sum.txt "$EXPECTED"
if [ $? -eq 0 ]; then
  echo 1 > /logs/verifier/reward.txt
else
  echo 0 > /logs/verifier/reward.txt
fi
"""
SOLUTION = "rm junk.txt; echo $(( $(paste -sd+ data/numbers.txt) )) > sum.txt"
FILES = {
    "instruction.md": "Write the sum of data/numbers.txt to sum.txt, and remove junk.txt.\n",
    "task.toml": SETTINGS,
    "environment/Dockerfile": DOCKERFILE,
    "environment/numbers.txt": "40\n2\n",
    "tests/test.sh": TEST,
    "tests/expected.txt": "42\n",
    "solution/solve.sh": SOLUTION,
}


def write_task(folder, changes=None):
    for name, text in (FILES | (changes or {})).items():
        if text is not None:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)
    return folder
