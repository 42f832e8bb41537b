"""This module runs a task's tests/test.sh on the agent's files, and reads the verdict of that script."""

import json
import math
import re
import secrets
from pathlib import Path

from stages.sandbox.harbor.handover import COPY_S, NoVerdict, upload
from stages.sandbox.inside import source_of
from stages.sandbox.terminal import Terminal

GUARD = "/tests/.rota/verifier.sh"
PREPARE = 'rm -rf /logs && mkdir -p /logs/verifier /logs/agent /tests/.rota && cat > "$0"'
CHECKSUMS = "cd /tests && xargs -0 cksum"
READ_VERDICTS = """kill -KILL -1 2>/dev/null; ls /logs/.rota-unfinished-* >&2 2>/dev/null
cd /logs/verifier 2>/dev/null || exit
for name in reward.txt reward.json; do [ -f $name ] && [ ! -h $name ] && head -c 65536 $name && printf '\\0'; done"""


def verify(terminal: Terminal, tests: Path, variables: list[str], timeout_s: float) -> tuple[float, str]:
    """Return the reward and the tests' last words, or raise `NoVerdict`."""
    run, word = terminal.sandbox.run, secrets.token_hex(16)
    upload(terminal, tests, "/tests")
    names = b"".join(b"./%s\0" % bytes(file.relative_to(tests)) for file in tests.rglob("*") if file.is_file())
    checksums = run(["sh", "-c", CHECKSUMS], names, COPY_S).stdout
    run(["sh", "-c", PREPARE, GUARD], f"__rota_word={word}\n{source_of('verifier.sh')}".encode(), COPY_S)
    run(["sh", "-c", PREPARE, "/tests/.rota/sitecustomize.py"], source_of("sitecustomize.py").encode(), COPY_S)

    tested = terminal.run(["env", *variables, f"BASH_ENV={GUARD}", "bash", "/tests/test.sh"], b"", timeout_s)
    report = re.compile(rb"\n%s([^\0]*)\0" % word.encode())
    echoed, tested = report.findall(tested.stdout), tested._replace(stdout=report.sub(b"", tested.stdout))
    if tested.limit or not 0 <= tested.status < 128:  # a program that it ran may have killed it
        raise NoVerdict(f"tests/test.sh did not finish ({tested.ending}): {tested.last_words}")
    written = run(["sh", "-c", READ_VERDICTS], b"", COPY_S)
    if b".rota-unfinished" in written.stderr:
        raise NoVerdict("pytest was ended before it had finished.")
    if run(["sh", "-c", CHECKSUMS], names, COPY_S).stdout != checksums:
        raise NoVerdict("A file of /tests was changed while the tests ran.")
    if not written.stdout:
        raise NoVerdict(f"tests/test.sh wrote no /logs/verifier/reward.txt ({tested.ending}): {tested.last_words}")
    # Of two verdicts, one may come from a program that the tests ran. A script that fails keeps its own last word.
    verdicts = written.stdout.removesuffix(b"\0").split(b"\0") + list(
        filter(None, echoed[-1:] if tested.status else [])
    )
    return min(map(_as_reward, verdicts)), tested.last_words


def _as_reward(written: bytes) -> float:
    try:
        value = json.loads(written) if written.lstrip().startswith(b"{") else float(written)
        if isinstance(value, dict):
            (value,) = [value["reward"]] if "reward" in value else value.values()
        if math.isfinite(value):
            return float(value)
    except (ValueError, TypeError, OverflowError, RecursionError):
        pass
    raise NoVerdict(f"tests/test.sh wrote {written[:200]!r}. A verdict is one number, or JSON with the key `reward`.")
