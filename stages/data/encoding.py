"""Which encoding a text file has: by its mark, as UTF-8, or by the code page in which it reads most like language."""

import codecs
import re
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from typing import IO

from conf.errors import Refusal
from stages.data.rows import Origin

MARKS = {b"\xff\xfe\0\0": "utf-32", b"\0\0\xfe\xff": "utf-32", b"\xff\xfe": "utf-16", b"\xfe\xff": "utf-16"}
# What Excel's CSV exports use on Windows, on a Mac and for MS-DOS. The first wins a tie.
SINGLE_BYTE = ("cp1252", "mac_roman", "cp850", "cp437", "cp1250", "cp1251", "cp866", "cp1253", "cp1254")
# The first bytes of each East Asian code page's punctuation and everyday characters.
EVERYDAY = {
    "gb18030": {0xA1, 0xA3, *range(0xB0, 0xD8)},
    "cp932": {*range(0x81, 0x84), *range(0x88, 0x99)},
    "cp949": {0xA1, 0xA3, *range(0xB0, 0xC9)},
    "cp950": {0xA1, *range(0xA4, 0xC7)},
}
ALPHABETS = "àâçéèêëîïôùûüœ äöüßé áéíóúñüªº áàâãçéêíóôõúªº àèéìòù åäöæøé ąćęłńóśźż áčďéěíňóřšťúůýž áéíóöőúüű çğıİöşüâ"
OPENING, CLOSING, ANYWHERE = "“‘„«»¿¡€£¥§±", "”“’«»€°²³½¼¾®©™", "’–—…\xa0µ"  # noqa: RUF001
FREQUENT = "éèàáíóñüöäß"
MARGIN, MARGIN_OVER_WINDOWS = 0.25, 0.75  # the least difference in oddity that decides


def detect_encoding(opened: Callable[[], IO[bytes]], origin: Origin) -> str:
    with opened() as file:
        head = file.read(4096)
    for mark, name in MARKS.items():
        if head.startswith(mark):
            return name
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > max(len(head) // 8, 4 * min(even, odd)):
        return "utf-16-le" if odd > even else "utf-16-be"
    if even + odd > max(len(head) // 16, 4):
        raise Refusal(f"{origin.name} is neither text nor Parquet. Save it as JSON Lines, CSV or Parquet.")
    if undecodable_line(opened, "utf-8") is None:
        return "utf-8-sig"
    with opened() as file:
        lines = iter(lambda: file.readline(2**16), b"")
        sample = b"".join(islice((line for line in lines if not line.isascii()), 300))[: 2**16]
    as_utf8 = sample.decode(errors="replace")
    if head.startswith(codecs.BOM_UTF8) or len(re.findall("[^\0-\x7f]", as_utf8)) >= 2 * as_utf8.count("\ufffd"):
        return "utf-8-sig"  # with damage, whose line the reader reports
    name = _code_page(sample, origin)
    shown = max(re.findall(".{0,20}[^\0-\x7f].{0,20}", sample.decode(name, "replace"))[:1], default="")
    origin.notes.append(f"{origin.name} is not UTF-8, and was read as {name}: {shown!r}. data.encoding names another.")
    return name


def undecodable_line(opened: Callable[[], IO[bytes]], encoding: str) -> int | None:
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    with opened() as file:
        try:
            while block := file.read(2**20):
                line += decoder.decode(block).count("\n")
            decoder.decode(b"", final=True)
        except UnicodeError as error:
            return line + getattr(error, "object", b"")[: getattr(error, "start", 0)].count(b"\n")
    return None


def _code_page(sample: bytes, origin: Origin) -> str:
    readings: dict[str, str] = {}
    for name in (*SINGLE_BYTE, *EVERYDAY):
        with suppress(UnicodeError):
            readings.setdefault(codecs.getincrementaldecoder(name)().decode(sample), name)
    oddity = {text: _oddity(text, name) for text, name in readings.items()}
    close = [text for text in readings if oddity[text] < min(oddity.values()) + MARGIN]
    if any(
        name == "cp1252" and oddity[text] < oddity[close[0]] + MARGIN_OVER_WINDOWS for text, name in readings.items()
    ):
        return "cp1252"
    if len(close) == 1:
        return readings[close[0]]
    at = next((at for at, chars in enumerate(zip(*close, strict=False)) if len(set(chars)) > 1), 0)
    options = ", ".join(f"{readings[text]} gives {text[max(0, at - 12) : at + 12]!r}" for text in close[:4])
    raise Refusal(
        f"{origin.name} is not UTF-8, and its encoding is ambiguous: {options}.\n"
        "Name it in data.encoding, or save the file as UTF-8."
    )


def _oddity(text: str, encoding: str) -> float:
    """Counts what text in the wrong code page shows: symbols and capitals within words, and mixed alphabets."""
    total, latin, text = 0.0, [], f"  {text} "
    for match in re.finditer("[^\0-\x7f]", text):
        earlier, before, char, after = list(text[match.start() - 2 : match.end() + 1])
        beside_ascii = any(other.isascii() and other.isalpha() for other in (before, after))
        if encoding in EVERYDAY:
            code = char.encode(encoding, "replace")
            usual = len(code) == 2 and code[0] in EVERYDAY[encoding] and (code[1] > 0xA0 or encoding[:2] == "cp")
            spaced = encoding != "cp949" and before == " " and not earlier.isascii()
            total += 3 * (not usual or (unicodedata.name(char, "")[:6] == "HANGUL" and code[1] < 0xA1))
            total += 2 * (beside_ascii and before.isascii() and after.isascii()) + spaced
        elif unicodedata.category(char) not in ("Ll", "Lu", "Lo") or char in ANYWHERE:
            fits = (char in OPENING and not before.isalnum()) or (char in CLOSING and not after.isalpha())
            total += 0 if fits or char in ANYWHERE or (char in "×÷•·" and not beside_ascii) else 3  # noqa: RUF001
            total += char in "\u2013…" and before.islower() and after.islower()
            total += char == before or (char in ANYWHERE and after.isalpha() and not after.isascii())
        else:
            total += 2 * (char.isupper() and before.islower()) + 2 * (char.islower() and after.isupper())
            total += 2 * (char.isupper() and before.isupper() and after.islower())
            if unicodedata.name(char, "").startswith(("LATIN", "FEMININE", "MASCULINE")):
                latin.append(char if char == "İ" else char.lower())
                total += 2 * (not earlier.isascii() and not before.isascii()) + (char.lower() not in FREQUENT) / 4
                total += not (before.isalpha() or after.isalpha() or char in "àéèåªº")
            else:
                total += 3 * beside_ascii + (not before.isalpha() and not after.isalpha()) / 2
                total += char.lower() in "ђѓєѕјљњћќўџґъϊϋΐΰ"  # rare in the largest languages of their scripts
    foreign = min(sum(char not in alphabet for char in latin) for alphabet in ALPHABETS.split())
    return total + foreign + sum(char not in ALPHABETS for char in latin)
