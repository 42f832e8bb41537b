"""Bounds what `${...}` expands to, before OmegaConf follows it. Ten lines can otherwise stand for gigabytes."""

import re
from typing import Any

from conf.errors import Refusal

MAX_REFERENCES = 2_000
REFERENCE = re.compile(r"\$\{\s*(?:oc\.select:\s*)?(\.*)([\w.\[\]-]+)")
Place = tuple[str, ...]


def check_interpolations(tree: Any) -> None:
    """`tree` is plain, with nothing resolved."""
    references: dict[Place, list[Place]] = {}
    _collect(tree, (), references)
    waiting: list[tuple[Place, tuple[Place, ...]]] = [(place, (place,)) for place in references]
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


def _collect(value: Any, place: Place, references: dict[Place, list[Place]]) -> None:
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            _collect(item, (*place, str(key)), references)
    elif isinstance(value, str) and (found := REFERENCE.findall(value)):
        references[place] = [(*place[: -len(dots)], *re.findall(r"[\w-]+", key)) for dots, key in found]
