"""Each rank runs this program. It calls the functions that `Ranks` names, and sends back a result or a traceback."""

import faulthandler
import gc
import signal
import sys
import traceback
from multiprocessing.connection import Connection
from pkgutil import resolve_name

SHOWN_FRAMES = 8


def serve(pipe: Connection) -> None:
    while True:
        function, arguments = pipe.recv()
        try:
            result = resolve_name(function)(**arguments)
            if "torch" in sys.modules and sys.modules["torch"].cuda.is_initialized():
                # A kernel's error shows only at a later call, which would be the next check's.
                sys.modules["torch"].cuda.synchronize()
        except Exception as error:
            first_line = str(error).strip().partition("\n")[0]
            pipe.send(((f"{type(error).__name__}: {first_line}", traceback.format_exc(-SHOWN_FRAMES)), None))
        else:
            gc.collect()  # engines hold cycles, and the next check needs their memory
            pipe.send((None, result))


if __name__ == "__main__":
    faulthandler.enable(all_threads=False)
    faulthandler.register(signal.SIGUSR1)
    serve(Connection(int(sys.argv[1])))
