"""`python -m stages.processes SERVER READING WRITING` serves one session on two descriptors, which may be the same."""

import sys
from contextlib import suppress
from pkgutil import resolve_name

from stages.processes.session import Channel

if __name__ == "__main__":
    channel = Channel(int(sys.argv[2]), int(sys.argv[3]))
    with suppress(EOFError):
        resolve_name(sys.argv[1])(*channel.receive()).serve(channel)
