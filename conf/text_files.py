"""This module decodes users' text files, and reads their YAML within limits."""

import codecs
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import yaml

from conf.errors import Refusal

# UTF-32's marks come first, since one of them begins with UTF-16's.
MARKS = {codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF32_BE: "utf-32", codecs.BOM_UTF8: "utf-8"}
MARKS |= {codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}
MAX_YAML_BYTES, MAX_YAML_NESTING = 2**20, 32


def marked_encoding(start: bytes) -> str | None:
    return next((encoding for mark, encoding in MARKS.items() if start.startswith(mark)), None)


def undecodable(error: UnicodeDecodeError, encoding: str, lines_before: int = 0) -> str:
    """Say where decoding failed, as `line 3: the byte 0xE9 is not utf-8`."""
    line = lines_before + 1 + line_ends(error.object[: error.start].decode(error.encoding.replace("charmap", encoding)))
    return f"line {line}: the byte 0x{error.object[error.start]:02X} is not {encoding}"


def line_ends(text: str) -> int:
    return text.count("\n") + text.count("\r") - text.count("\r\n")


def decoded(content: bytes, name: object) -> str:
    """Return the text of a small file, which is UTF-8 or has a byte-order mark."""
    encoding = marked_encoding(content) or "utf-8"
    try:
        text = content.decode(encoding).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        raise Refusal(f"{name}, {undecodable(error, encoding)}. Save the file as UTF-8.") from None
    if "\0" in text:
        line = 1 + line_ends(text.partition("\0")[0])
        raise Refusal(f"{name}, line {line}: the byte 0x00 is not text. Save the file as UTF-8.")
    return text


def read_yaml_text(file: Path) -> str:
    if file.stat().st_size > MAX_YAML_BYTES:
        raise Refusal(f"{file} has more than {MAX_YAML_BYTES:,} bytes, which is the limit for a configuration.")
    return decoded(file.read_bytes(), file)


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
