"""This module copies what an agent has made into the verifier's sandbox, but nothing that could forge the verdict.

The agent's sandbox may answer anything, so every name in its archive is checked here.
"""

import io
import tarfile
from dataclasses import replace
from pathlib import Path, PurePosixPath

from stages.sandbox.base import Result
from stages.sandbox.terminal import Terminal

SYSTEM = (
    *("bin", "boot", "dev", "etc", "lib", "lib32", "lib64", "libx32", "opt", "proc", "run", "sbin", "sys", "usr"),
    *("var", "logs", "solution", "tests"),
)
RUNNERS_HOOKS = ("conftest.py", "pytest.ini", ".pytest.ini", "sitecustomize.py", "usercustomize.py")
RUNNERS_SETTINGS = ("pyproject.toml", "setup.cfg", "tox.ini", "pytest.toml")  # in /, pytest would find them from /tests
COPY_S = 600.0
# A link could make a test compare its expected file with itself.
DROP_LINKS = """for link; do
    case $(readlink -m "$link" || echo /) in / | /tests* | /logs* | /proc* | /dev/fd*) rm -f "$link" ;; esac
done"""


class NoVerdict(Exception):
    """A task's work could not be tested, or its tests gave no reward. The agent may be the cause."""


def upload(terminal: Terminal, folder: Path, target: str) -> None:
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        tar.add(folder.resolve(), ".")
    script = 'rm -rf "$0" && mkdir -p "$0" && tar -x -o -C "$0"'
    _require(terminal.sandbox.run(["sh", "-c", script, target], archive.getvalue(), COPY_S), f"Copying {folder}")


def hand_over(agents: Terminal, verifiers: Terminal) -> None:
    """Make the verifier's files equal the agent's, except for those of the system and of test runners."""
    workdir = PurePosixPath(_require(verifiers.run(["pwd"], b"", COPY_S), "`pwd`").stdout.decode().strip())
    wanted = [path for path in _paths(agents, workdir) if _is_carried(path, workdir)]
    sandbox = agents.sandbox
    sandbox.settings = replace(sandbox.settings, output_mb=sandbox.settings.disk_mb * 9 // 8 + 1)
    packed = sandbox.run(["tar", "-c", "-C", "/", "--no-recursion", "--null", "-T", "-"], _listed(wanted), COPY_S)
    agents.close()
    if packed.limit:
        raise NoVerdict(f"The agent's files were not copied ({packed.ending}). Is sandbox.disk_mb large enough?")
    archive, members = _checked(packed.stdout, set(wanted))
    del packed

    gone = [path for path in _paths(verifiers, workdir) if _is_carried(path, workdir)]
    gone = [path for path in gone if not (path in members and members[path].isdir())]
    links = [path for path, member in members.items() if member.issym()]
    # These fail on a folder that is mounted read-only, which is the same in both sandboxes.
    run = verifiers.sandbox.run
    run(["sh", "-c", "cd / && xargs -0 -r rm -rf --"], _listed(gone), COPY_S)
    run(["tar", "-x", "-o", "-p", "-C", "/"], archive, COPY_S)
    _require(run(["sh", "-c", 'cd / && xargs -0 -r sh -c "$0" sh', DROP_LINKS], _listed(links), COPY_S), "`readlink`")


def _paths(terminal: Terminal, workdir: PurePosixPath) -> list[PurePosixPath]:
    """Return all that is outside the system's folders or in `workdir`, with each folder before its content."""
    pruned = [word for name in SYSTEM for word in ("-path", f"/{name}", "-prune", "-o")]
    roots = ["/", *([str(workdir)] if workdir.parts[1:] and workdir.parts[1] in SYSTEM else [])]
    result = terminal.sandbox.run(["find", *roots, "-xdev", *pruned, "-print0"], b"", COPY_S)
    if result.limit:
        raise NoVerdict(f"The sandbox's files were not listed ({result.ending}).")
    names = result.stdout.decode(errors="surrogateescape").split("\0")
    return sorted({PurePosixPath(name) for name in names if name.startswith("/")})


def _is_carried(path: PurePosixPath, workdir: PurePosixPath) -> bool:
    root, *parts = path.parts
    if root != "/" or not parts or ".." in parts or path.name.startswith(".rota-"):
        return False
    if parts[0] in SYSTEM and not (workdir.parts[1:] and path.is_relative_to(workdir)):
        return False
    in_a_home = {"root": parts[1:2], "home": parts[2:3]}.get(parts[0], [])
    if any(name.startswith(".") for name in in_a_home):  # shells and Python read their settings there
        return False
    return not (set(parts) & set(RUNNERS_HOOKS) or parts[0] in RUNNERS_SETTINGS)


def _checked(packed: bytes, wanted: set[PurePosixPath]) -> tuple[bytes, dict[PurePosixPath, tarfile.TarInfo]]:
    """Return an archive of the `wanted` files, folders and links, none of which is written through a link."""
    archive, members = io.BytesIO(), dict[PurePosixPath, tarfile.TarInfo]()
    try:
        with (
            tarfile.open(fileobj=io.BytesIO(packed), mode="r:") as given,
            tarfile.open(fileobj=archive, mode="w") as tar,
        ):
            for member in given:
                path = "/" / PurePosixPath(member.name)
                is_plain = member.isdir() or member.issym() or (member.isreg() and not member.issparse())
                is_a_twin = member.islnk() and "/" / PurePosixPath(member.linkname) in members
                has_a_folder = all(
                    members[one].isdir() if one in members else one not in wanted for one in path.parents
                )
                if path in wanted and path not in members and has_a_folder and (is_plain or is_a_twin):
                    members[path] = member
                    tar.addfile(member, given.extractfile(member) if member.isreg() else None)
    except (tarfile.TarError, OSError, ValueError) as error:
        raise NoVerdict(f"The agent's files were not copied: {error}") from None
    return archive.getvalue(), members


def _listed(paths: list[PurePosixPath]) -> bytes:
    return "".join(f".{path}\0" for path in paths).encode(errors="surrogateescape")


def _require(result: Result, what: str) -> Result:
    if not result.succeeded:
        raise NoVerdict(f"{what} has failed in the sandbox ({result.ending}): {result.last_words}")
    return result
