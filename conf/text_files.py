"""Users' text files: their encoding, and YAML within limits."""

import re
import unicodedata
from codecs import BOM_UTF8
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import IO, Any

import yaml

from conf.errors import Refusal

UNICODE = ("utf-8", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
# What Excel's CSV exports use on Windows, on a Mac and for MS-DOS.
CODE_PAGES = (
    *("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "mac-roman", "cp437", "cp850", "cp866"),
    *("gb18030", "cp932", "cp949", "cp950"),
)
SAMPLE_BYTES, CONTEXT_BYTES = 2**16, 20
LONG_ASCII = re.compile(rb"[\x01-\x7f]{%d,}" % (2 * CONTEXT_BYTES + 2))
NEAR = 0.95  # of the best confidence
MAX_YAML_BYTES, MAX_YAML_NESTING = 2**20, 32


def encoding_sample(file: IO[bytes]) -> bytes:
    """The file's start without the middle of each long run of ASCII, which is the same in every code page."""

    def ends(run: re.Match[bytes]) -> bytes:
        odd = len(run[0]) % 2  # an even number of bytes goes, so that UTF-16 stays aligned
        return run[0][: CONTEXT_BYTES + odd] + run[0][-CONTEXT_BYTES:]

    sample = b""
    while len(sample) <= SAMPLE_BYTES and (block := file.read(2**20)):
        sample = LONG_ASCII.sub(ends, sample + block)
    return sample


def detect_encoding(sample: bytes, candidates: tuple[str, ...]) -> str:
    """Text that is mostly UTF-8 counts as UTF-8, so that a damaged line is refused and the rest is not garbled."""
    valid = sample.decode(errors="ignore")
    damaged = len(sample.decode(errors="replace")) - len(valid)
    beyond_ascii = len(valid) - len(valid.encode("ascii", "ignore"))
    if sample.startswith(BOM_UTF8) or (beyond_ascii >= damaged and b"\0" not in sample):
        return "utf-8"

    import chardet

    guesses = chardet.detect_all(
        sample, max_bytes=SAMPLE_BYTES, include_encodings=candidates, no_match_encoding="utf-8", compat_names=False
    )
    near = [guess for guess in guesses if guess["encoding"] and guess["confidence"] >= NEAR * guesses[0]["confidence"]]
    name = min(near, key=partial(_unlikeliness, sample))["encoding"] if near else None
    return "cp950" if name == "big5hkscs" else name or "utf-8"  # chardet has one name for all kinds of Big5


def _unlikeliness(sample: bytes, guess: Any) -> tuple[int, float]:
    """English with a few accents scores alike in all Western pages. A wrong one puts capitals or symbols into words."""
    in_words = re.findall(r"(?<=[a-z])[^\0-\x7f]", sample.decode(guess["encoding"], "replace"))
    odd = sum(unicodedata.category(char) not in ("Ll", "Pf", "Pd", "Zs") and char not in "…·" for char in in_words)
    return odd, -guess["confidence"] * (1.005 if guess["encoding"] == "cp1252" else 1)  # it is by far the commonest


def read_yaml_text(file: Path) -> str:
    """Bytes that are not Unicode become U+FFFD. They do no harm in a comment, and `require_decoded` refuses a value."""
    if file.stat().st_size > MAX_YAML_BYTES:
        raise Refusal(f"{file} has more than {MAX_YAML_BYTES:,} bytes, which is the limit for a configuration.")
    content = file.read_bytes()
    encoding = detect_encoding(encoding_sample(BytesIO(content)), UNICODE)
    return content.decode(encoding, "replace").removeprefix("\ufeff")


def require_decoded(node: yaml.Node, place: str) -> None:
    if isinstance(node, yaml.ScalarNode) and "\ufffd" in node.value:
        raise Refusal(f"{place} is not UTF-8. Save the file as UTF-8.")


@contextmanager
def refusing_bad_yaml(file: Path) -> Iterator[None]:
    try:
        yield
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise Refusal(f"{file}, line {line} is not YAML: {error.problem}.") from None
    except RecursionError:
        raise Refusal(f"{file} nests more than {MAX_YAML_NESTING} deep, which is the limit.") from None
    except (OSError, yaml.YAMLError) as error:
        raise Refusal(f"{file} cannot be read: {str(error).splitlines()[0]}.") from None
