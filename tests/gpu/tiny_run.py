"""A program that runs `+experiment=tiny` in its own process, in the folder and with the settings that it is given."""

import sys

from tests.support.in_process import run

if __name__ == "__main__":
    run(*sys.argv[1:])
