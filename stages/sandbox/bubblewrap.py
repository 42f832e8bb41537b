"""`Bubblewrap` is the default sandbox: Linux's namespaces, set up by `bwrap`."""

import json
import os
import platform
import shutil
from contextlib import ExitStack
from pathlib import Path

from conf.errors import Refusal
from conf.schema.sandbox import SandboxConfig
from stages.sandbox.mounts import HOME, WORKSPACE, mount_options, own_python, python_of, search_path
from stages.sandbox.seccomp import MACHINES, seccomp_filter
from stages.sandbox.supervised import SupervisedSandbox

USER, NOBODY = 1000, 65534
INSTALL = "Install it with `sudo apt-get install bubblewrap` (or dnf, or `conda install -c conda-forge bubblewrap`)."


class Bubblewrap(SupervisedSandbox):
    ignores = ("image", "url", "args")
    advice = (
        "bubblewrap 0.7 or later is needed, and user namespaces. On Ubuntu, allow them with "
        "`sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0`. Start a Docker container with `--security-opt "
        "seccomp=unconfined --security-opt apparmor=unconfined --security-opt systempaths=unconfined`. Or choose "
        "another sandbox.backend."
    )

    @classmethod
    def check(cls, settings: SandboxConfig) -> None:
        if platform.system() != "Linux" or platform.machine() not in MACHINES:
            raise Refusal("bubblewrap runs on Linux, on x86-64 or ARM64. Choose another sandbox.backend.")
        if not shutil.which("bwrap"):
            raise Refusal(f"A model's code runs in a sandbox, and bubblewrap is not installed.\n{INSTALL}")
        python_of(settings)

    @property
    def python(self) -> str:
        return python_of(self.settings).executable

    def init_options(self) -> dict[str, bool]:
        # Before Linux 5.14, RLIMIT_NPROC counts all of a user's processes, so there only process 1 keeps that limit.
        release = tuple(int(part) for part in platform.release().split(".")[:2] if part.isdigit())
        return {"counts_by_namespace": release >= (5, 14), "is_bare": True}

    def variables(self) -> dict[str, str]:
        return {"PATH": search_path(self.settings), "HOME": HOME, "USER": "sandbox"}

    def launch(self) -> None:
        """Start `bwrap`. Under root it waits for a map of users, by which the programs run as `nobody`."""
        command = [shutil.which("bwrap") or "bwrap", "--unshare-user", "--unshare-all", "--as-pid-1", "--new-session"]
        command += ["--share-net"] if self.settings.network else []
        command += ["--hostname", "sandbox", "--chdir", WORKSPACE, *mount_options(self.settings)]
        with ExitStack() as ours, ExitStack() as theirs:
            with ExitStack() as filling:
                seccomp, to_fill = _pipe(theirs, filling)
                os.write(to_fill, seccomp_filter())
            command += ["--seccomp", str(seccomp)]
            if os.getuid() != 0:
                command += ["--uid", str(USER), "--gid", str(USER)]
                return self.spawn(command, own_python().executable, env={}, pass_fds=[seccomp])
            (info, to_tell), (to_wait, release) = _pipe(ours, theirs), _pipe(theirs, ours)
            command += ["--info-fd", str(to_tell), "--userns-block-fd", str(to_wait)]
            command += ["--cap-drop", "ALL", "--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]
            self.spawn(command, own_python().executable, env={}, pass_fds=[seccomp, to_tell, to_wait])
            theirs.close()
            with open(info, closefd=False) as told:
                pid = json.load(told)["child-pid"]
            for name in ("uid_map", "gid_map"):
                Path(f"/proc/{pid}/{name}").write_text(f"0 0 1\n{USER} {NOBODY} 1\n")
            os.write(release, b"1")


def _pipe(reader: ExitStack, writer: ExitStack) -> tuple[int, int]:
    """Return a pipe, each of whose ends is closed by its own stack."""
    reading, writing = os.pipe()
    reader.callback(os.close, reading)
    writer.callback(os.close, writing)
    return reading, writing
