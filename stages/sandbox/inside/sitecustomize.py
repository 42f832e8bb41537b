"""Each Python that a Harbor task's tests/test.sh starts reads this file first.

`python -m` and `python -c` put the agent's folder before all others, where a `json.py` would take over the test runner.
Here that folder comes last, and only for what the tests themselves import. A pytest that is cut short leaves a mark.
"""

import atexit
import os
import sys
from importlib.machinery import PathFinder

UNFINISHED = f"/logs/.rota-unfinished-{os.getpid()}"
INSTALLED = (os.path.dirname(os.__file__), *(path for path in sys.path if path.endswith("-packages")))


class Watch:
    """`Watch` is asked first about each import, and finds nothing."""

    folder = ""  # the working folder, once it is off the path

    @classmethod
    def find_spec(cls, name: str, *_: object) -> None:
        runs_no_script = getattr(sys, "argv", ["a script"])[0] in ("-m", "-c", "-", "")
        if runs_no_script and not cls.folder and sys.path[0] in ("", os.getcwd()):
            cls.folder = os.getcwd()
            del sys.path[0]
        if name == "_pytest.main" and not os.path.exists(UNFINISHED):
            open(UNFINISHED, "w").close()
            atexit.register(os.remove, UNFINISHED)


class WorkingFolder:
    """`WorkingFolder` is asked last, and finds the agent's modules for all but installed libraries."""

    @classmethod
    def find_spec(cls, name: str, path: object = None, *_: object) -> object:
        if path or not Watch.folder:
            return None
        frame = sys._getframe(1)
        while frame.f_back and frame.f_globals.get("__name__", "").startswith(("importlib", "_frozen_importlib")):
            frame = frame.f_back
        is_installed = str(frame.f_globals.get("__file__")).startswith(INSTALLED)
        if is_installed and frame.f_globals.get("__name__") != "runpy":
            return None
        return PathFinder.find_spec(name, [Watch.folder])


sys.meta_path[:] = [Watch, *sys.meta_path, WorkingFolder]  # type: ignore[list-item]
