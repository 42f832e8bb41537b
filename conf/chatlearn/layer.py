"""The settings that a ChatLearn configuration stands for, and the report on how they came about."""

import re
import shutil
import textwrap
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

from conf.chatlearn.leftovers import classify
from conf.chatlearn.sections import Section

HEADINGS = {
    "translated": "Translated",
    "replaced": "Replaced",
    "differs": "Not applied, so training differs",
    "unknown": "Unknown, and not applied",
    "unset": "Variables that are not set",
    "idle": "No meaning here",
}
MOST_IDLE_SHOWN = 12


@dataclass
class Layer:
    settings: dict[str, Any] = field(default_factory=dict)  # nested, as OmegaConf takes them
    notes: dict[str, dict[str, list[str]]] = field(default_factory=lambda: {heading: {} for heading in HEADINGS})

    def put(self, key: str, value: Any, reported: bool = True) -> None:
        """Sets a value from a file or a variable, which is text whatever it looks like. None sets nothing."""
        if value is None:
            return
        self.set(key, literal(value))
        if reported:
            model = re.fullmatch(r"models\.(\w+)\.(.+)", key)
            self.note("translated", f"{model[2] if model else key}={value}", model[1] if model else None)

    def set(self, key: str, value: Any) -> None:
        *parents, name = key.split(".")
        reduce(lambda tree, parent: tree.setdefault(parent, {}), parents, self.settings)[name] = value

    def get(self, key: str) -> Any:
        section, _, name = key.partition(".")
        return self.settings.get(section, {}).get(name)

    def note(self, heading: str, text: str, model: str | None = None) -> None:
        models = self.notes[heading].setdefault(text, [])
        models += [model] if model and model not in models else []

    def account_for(self, section: Section, model: str | None = None, trains: bool = True) -> None:
        """Reports each key that nothing took."""
        for key, leaf in section.rest().items():
            if leaf.value is not None:
                heading, text = classify(key, leaf, trains)
                self.note(heading, text, None if heading == "idle" else model)
        for key, leaf in section.leaves.items():
            if leaf.unset and (key not in section.rest() or classify(key, leaf, trains)[0] != "idle"):
                self.note("unset", leaf.unset)

    def report(self, title: str, model_count: int) -> str:
        lines, width = [title], shutil.get_terminal_size((120, 0)).columns
        for heading, notes in self.notes.items():
            by_models: dict[str, list[str]] = {}
            for text, models in notes.items():
                by_models.setdefault("all models" if len(models) == model_count > 1 else ", ".join(models), []).append(
                    text
                )
            if heading == "idle" and len(notes) > MOST_IDLE_SHOWN:
                by_models[""][MOST_IDLE_SHOWN:] = [f"and {len(notes) - MOST_IDLE_SHOWN} more of their kind"]
            if notes:
                lines.append(f"  {HEADINGS[heading]}")
            for names, texts in by_models.items():
                for text in texts if heading in ("replaced", "differs") else [", ".join(texts)]:
                    shown = "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
                    lines += textwrap.wrap(
                        f"{names}: {shown}" if names else shown,
                        max(width, 60),
                        initial_indent=" " * 4,
                        subsequent_indent=" " * 6,
                        break_long_words=False,
                        break_on_hyphens=False,
                    )
        return "\n".join(lines)


def literal(value: Any) -> Any:
    """Escaped, so that OmegaConf does not take it for an interpolation."""
    if isinstance(value, list):
        return [literal(item) for item in value]
    return re.sub(r"(\\*)\$\{", lambda match: match[1] * 2 + r"\${", value) if isinstance(value, str) else value
