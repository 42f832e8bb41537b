"""This program is process 1 under bubblewrap and Apptainer. It starts the programs, and holds them to the limits.

Nothing inside can signal or trace process 1, and Linux ends all others with it. It ends when its owner's socket does.
Every sandbox waits for it to start, so it imports little: no `contextlib`, and only the C half of `socket`.
"""

# ruff: noqa: SIM105

import _signal
import _socket
import ctypes
import marshal
import os
import resource
import select
import time

USER = 1000
PR_SET_DUMPABLE = 4
WATCH_S = 0.05
LONGEST_REQUEST = 2**18  # bytes
FILES_IN_A_MB = 256  # an empty file takes the kernel's memory, and none of the disk
ETC = {
    "passwd": f"root:x:0:0::/root:/bin/sh\nsandbox:x:{USER}:{USER}::/home/sandbox:/bin/sh\n",
    "group": f"root:x:0:\nsandbox:x:{USER}:\n",
    "hosts": "127.0.0.1 localhost sandbox\n::1 localhost\n",
}


class Init:
    def __init__(self, owner: _socket.socket, limits: dict[str, int], environment: dict[str, str]) -> None:
        self._owner, self._limits, self._environment = owner, limits, environment
        self._running: dict[int, int] = {}  # from a program's id to the socket that takes its exit status
        self._stopped_at: dict[int, str] = {}
        self._waited_ns: dict[str, int] = {}  # for a core, by process
        self._starved_ns = self._files = 0
        # A program may make / unreadable, so all that this process reads later is reached from here.
        self._folder, *self._disks = (os.open(path, os.O_RDONLY) for path in (".", "/", "/dev/shm"))
        os.chdir("/proc")

    def serve(self) -> None:
        signals, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        _signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        _signal.signal(_signal.SIGCHLD, lambda *_: None)
        self._owner.send(b"ready")
        watched_at = time.monotonic()
        while True:
            ready = select.select([self._owner.fileno(), signals, *self._running.values()], [], [], WATCH_S)[0]
            for pid, status in self._running.items():
                if status in ready:  # the owner has asked to end it
                    _kill(-pid)
                    _kill(pid)
            if signals in ready:
                os.read(signals, 4096)
            self._reap()
            if self._owner.fileno() in ready and not self._answer():
                return
            if time.monotonic() - watched_at >= WATCH_S:
                watched_at = time.monotonic()
                self._watch()

    def _answer(self) -> bool:
        """Start a program, or say how long the programs have waited for a core. Return False if the owner has gone."""
        request, attached, _, _ = self._owner.recvmsg(LONGEST_REQUEST, 256, _socket.MSG_CMSG_CLOEXEC)
        if attached:
            *streams, status = memoryview(attached[0][2]).cast("i")
            pid = os.fork()
            if pid == 0:
                self._become(marshal.loads(request), streams)
            self._running[pid] = status
            for stream in streams:
                os.close(stream)
        elif request:
            self._owner.send(b"%d" % self._starved_ns)
        return bool(request)

    def _become(self, command: list[str], streams: list[int]) -> None:
        try:
            os.setsid()
            for number, stream in enumerate(streams):
                os.dup2(stream, number)
            os.fchdir(self._folder)
            for number in (_signal.SIGPIPE, _signal.SIGXFSZ):  # Python ignores these, and a program would inherit that
                _signal.signal(number, _signal.SIG_DFL)
            _limit(resource.RLIMIT_DATA, self._limits["memory_mb"] << 20)
            _limit(resource.RLIMIT_NOFILE, 1024)
            _limit(resource.RLIMIT_CORE, 1)  # unlike 0, this also keeps a dump from the host's handler of crashes
            if self._limits.get("counts_by_namespace"):
                _limit(resource.RLIMIT_NPROC, self._limits["processes"] + 2)  # with this process, and one too many
            os.execvpe(command[0], command, self._environment)
        except BaseException as error:
            os.write(2, f"{command[0]}: {error}\n".encode())
        finally:
            os._exit(127)

    def _reap(self) -> None:
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] in self._running:
                    self._report(ended[0], os.waitstatus_to_exitcode(ended[1]))
        except ChildProcessError:
            pass

    def _report(self, pid: int, exit_status: int) -> None:
        status = self._running.pop(pid)
        try:
            os.write(status, f"{exit_status} {self._stopped_at.pop(pid, '')}".encode())
        except OSError:
            pass
        os.close(status)

    def _watch(self) -> None:
        pids = [name for name in os.listdir() if name.isdigit() and name != "1"]
        waited = {pid: int((_read(f"{pid}/schedstat").split() or [b"0"] * 2)[1]) for pid in pids}
        self._starved_ns += max([0, *(now - self._waited_ns.get(pid, 0) for pid, now in waited.items())])
        self._waited_ns = waited
        if limit := self._passed_limit(pids):
            self._stopped_at = dict.fromkeys(self._running, limit)
            _kill(-1)

    def _passed_limit(self, pids: list[str]) -> str:
        statuses = [_numbers(f"{pid}/status") for pid in pids]
        if sum(status.get(b"Threads:", 0) for status in statuses) > self._limits["processes"]:
            return "processes"
        most_kb = self._limits["memory_mb"] << 10
        resident = [_resident_kb(pid, status) for pid, status in zip(pids, statuses, strict=True)]
        # Forks share pages, so the slower proportional count decides.
        if sum(resident) > most_kb and sum(map(_proportional_kb, pids, resident)) > most_kb:
            return "memory"
        before = self._files
        self._files = sum(disk.f_files - disk.f_ffree for disk in map(os.statvfs, self._disks))
        return "disk" if self._files > max(self._limits["disk_mb"] * FILES_IN_A_MB, before) else ""


def _resident_kb(pid: str, status: dict[bytes, int]) -> int:
    if b"RssAnon:" not in status:  # its first thread has ended, and others may live on
        try:
            status = _numbers(f"{pid}/task/{os.listdir(f'{pid}/task')[-1]}/status")
        except (OSError, IndexError):
            return 0
    return sum(status.get(name, 0) for name in (b"RssAnon:", b"RssShmem:", b"VmSwap:"))


def _proportional_kb(pid: str, resident_kb: int) -> int:
    shares = _numbers(f"{pid}/smaps_rollup")
    if b"Pss_Anon:" not in shares:
        return resident_kb
    return sum(shares.get(name, 0) for name in (b"Pss_Anon:", b"Pss_Shmem:", b"SwapPss:"))


def _numbers(path: str) -> dict[bytes, int]:
    lines = map(bytes.split, _read(path).split(b"\n"))
    return {words[0]: int(words[1]) for words in lines if len(words) > 1 and words[1].isdigit()}


def _read(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:  # the process has just ended
        return b""


def _limit(kind: int, most: int) -> None:
    hard = resource.getrlimit(kind)[1]
    most = most if hard == resource.RLIM_INFINITY else min(most, hard)
    resource.setrlimit(kind, (most, most))


def _kill(target: int) -> None:
    try:
        os.kill(target, _signal.SIGKILL)
    except ProcessLookupError:
        pass


def _furnish() -> None:
    """Leave root behind, and write the files that a sandbox with no image lacks."""
    if os.getuid() == 0:  # root's programs could read its files in the mounted folders, and know no limit of processes
        os.setgroups([])
        os.setresgid(USER, USER, USER)
        os.setresuid(USER, USER, USER)
    for name, text in ETC.items():
        if not os.path.exists(f"/etc/{name}"):
            with open(f"/etc/{name}", "w") as file:
                file.write(text)


def main() -> None:
    if os.getpid() != 1:  # `kill(-1)` would then reach further than the sandbox
        raise SystemExit("The sandbox has no namespace of processes.")
    with open("/proc/self/oom_score_adj", "w") as score:
        score.write("1000")  # if the machine runs out of memory, Linux ends a sandbox and not the trainer
    os.closerange(3, 2**20)
    owner = _socket.socket(fileno=0)
    limits, environment = marshal.loads(owner.recv(LONGEST_REQUEST))
    os.umask(0o022)
    if limits.get("is_bare"):
        _furnish()
    ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 0, 0, 0, 0)
    _signal.signal(_signal.SIGINT, _signal.SIG_DFL)  # a signal reaches process 1 only if it has a handler
    Init(owner, limits, {**os.environ, **environment}).serve()
    os._exit(0)


if __name__ == "__main__":
    main()
