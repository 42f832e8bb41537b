"""This program reads a script and its input, and runs the script as `python main.py < input` would.

The input becomes a file, since contest programs often ask for its size.
"""

import os
import sys

if __name__ == "__main__":
    source = sys.stdin.buffer.read(int(sys.stdin.buffer.readline()))
    with open("main.py", "wb") as script, open("input.txt", "wb") as given:
        script.write(source)
        given.write(sys.stdin.buffer.read())
    os.dup2(os.open("input.txt", os.O_RDONLY), 0)
    os.execv(sys.executable, [sys.executable, "main.py"])
