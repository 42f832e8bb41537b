"""Bounds what `${...}` expands to, before OmegaConf follows it. Ten lines can otherwise stand for gigabytes."""

import re
from typing import Any

from conf.errors import Refusal
from conf.schema.setting import leaves

MAX_REFERENCES = 2_000
REFERENCE = re.compile(r"\$\{\s*(?:oc\.select:\s*)?(\.*)([\w.\[\]-]+)")
KeyPath = tuple[str, ...]


def check_interpolations(tree: Any) -> None:
    """`tree` is plain, with nothing resolved."""
    references: dict[KeyPath, list[KeyPath]] = {}
    for path, value in leaves(tree):
        place = tuple(map(str, path))
        if found := REFERENCE.findall(str(value)):
            references[place] = [(*place[: -len(dots)], *re.findall(r"[\w-]+", key)) for dots, key in found]
    waiting: list[tuple[KeyPath, tuple[KeyPath, ...]]] = [(place, (place,)) for place in references]
    count = 0
    while waiting:
        place, chain = waiting.pop()
        for target in references[place]:
            count += 1
            if count > MAX_REFERENCES:
                raise Refusal(
                    f"{'.'.join(chain[0])}: the settings expand beyond the limit of {MAX_REFERENCES:,} `${{...}}`."
                )
            # A reference may be to a section, or lead through another reference. OmegaConf reports a cycle itself.
            reached = [other for other in references if other[: len(target)] == target[: len(other)]]
            waiting += [(other, (*chain, other)) for other in reached if other not in chain]
