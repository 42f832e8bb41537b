"""This module writes the seccomp filter of a bubblewrap sandbox, which shuts the ways past its limits."""

import errno
import platform
import socket
import struct
from functools import cache

# Each pair has the number on x86-64, and that on ARM64.
MACHINES = ("x86_64", "aarch64")
AUDIT_ARCH = (0xC000003E, 0xC00000B7)
UNKNOWN_CALLS = {
    "unshare": (272, 97),  # in a namespace of its own, a program could mount a disk with no limit
    "clone3": (435, 435),  # a filter cannot read its flags, and libc falls back on `clone`
    # These hold memory that no process is charged for.
    "memfd_create": (319, 279),
    "memfd_secret": (447, 447),
    "shmget": (29, 194),
    "msgget": (68, 186),
    "semget": (64, 190),
    # The user's keyring is inherited.
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    "io_uring_setup": (425, 425),  # its operations pass no filter
    # Programs do not need these, and most faults of the kernel are reached through them.
    "bpf": (321, 280),
    "perf_event_open": (298, 241),
    "userfaultfd": (323, 282),
}
LOAD, IF_EQUAL, IF_AT_LEAST, IF_ANY_BIT, RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
NUMBER, ARCH, FIRST_ARGUMENT = 0, 4, 16  # offsets in `struct seccomp_data`
ALLOW, FAIL = 0x7FFF0000, 0x00050000
X32_CALLS, CLONE_NEWUSER = 0x40000000, 0x10000000
FORBIDDEN_ARGUMENTS = {
    "clone": ((56, 220), IF_ANY_BIT, CLONE_NEWUSER),
    "socket": ((41, 198), IF_EQUAL, getattr(socket, "AF_VSOCK", 40)),  # it reaches a VM's host from any namespace
    "prlimit64": ((302, 261), IF_EQUAL, 1),  # process 1 keeps the limits
}


@cache
def seccomp_filter() -> bytes:
    """Return the filter as classic BPF. An instruction is its code, its jumps if true and if false, and a value."""
    machine = MACHINES.index(platform.machine())
    unknown, forbidden = (RETURN, 0, 0, FAIL | errno.ENOSYS), (RETURN, 0, 0, FAIL | errno.EPERM)
    allowed = RETURN, 0, 0, ALLOW
    program = [(LOAD, 0, 0, ARCH), (IF_EQUAL, 1, 0, AUDIT_ARCH[machine]), unknown]
    program += [(LOAD, 0, 0, NUMBER), (IF_AT_LEAST, 0, 1, X32_CALLS), unknown]
    for numbers in UNKNOWN_CALLS.values():
        program += [(IF_EQUAL, 0, 1, numbers[machine]), unknown]
    for numbers, test, value in FORBIDDEN_ARGUMENTS.values():
        program += [(IF_EQUAL, 0, 4, numbers[machine]), (LOAD, 0, 0, FIRST_ARGUMENT), (test, 0, 1, value)]
        program += [forbidden, allowed]
    return b"".join(struct.pack("HBBI", *instruction) for instruction in [*program, allowed])
