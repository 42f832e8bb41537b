"""`PublicText` makes a run's settings and messages fit to publish as Markdown: no secret, local path or address."""

import json
import os
import re
from pathlib import Path
from typing import Any

from conf.keys import leaves
from conf.redaction import REDACTED, map_texts
from conf.schema import Config
from conf.schema.setting import values_of
from conf.secrets import SECRET_NAME, redactor_for
from flows.process.errors import printable
from stages.rewards.functions import BUILT_IN

ADDRESS = re.compile(r"\b[a-z][a-z0-9+.-]{1,20}://[^\s\"'<>]+", re.I)
# A path has two parts or more, so that `/no_think` and `</answer>` are none.
PATH = re.compile(r"(?<![\w<…/\\])(?:(?:~|\.\.?|/[\w.@~-][\w.@+=~-]*)/|[A-Z]:\\)[^\s\"'<>,;:)\]]*")
# Users' code may take a key under any name, so no text among its arguments is shown.
OWN_ARGUMENTS = re.compile(r".*\.(call\.args|environment_args|loss_args|args)")
LEFT_OUT = "<text>"
MARKUP = re.compile(r"[\\`*_{}\[\]<>&|#!~$]")
LONGEST_VALUE = 400  # characters


class PublicText:
    def __init__(self, config: Config, *folders: str) -> None:
        """`config` has the run's secrets. `folders` are further local places that a message may name."""
        self._config, self._redactor = config, redactor_for(config)
        texts = [value for _, value in leaves(values_of(config)) if isinstance(value, str) and _is_a_path(value)]
        known = {str(folder) for path in (*texts, *folders) for folder in Path(path).parents}
        known |= {*folders, os.path.expanduser("~")}
        # These are known whole, and may have spaces, at which `PATH` would end.
        self._folders = sorted((folder for folder in known if folder.count("/") > 1), key=len, reverse=True)

    def setting(self, key: str, value: Any) -> str:
        """Return the value of the setting `key` as a span of code."""
        if key.endswith(".mcp_servers"):
            value = list(value or ())  # their commands, variables and headers are the user's own affair
        elif key.endswith(".url") and value:
            value = "<address>"
        elif key.endswith(".chat_template") and value:
            value = "<the template in this folder>"
        elif OWN_ARGUMENTS.fullmatch(key) and not self._is_of_a_built_in_reward(key):
            value = _without_texts(value)
        return self.code(_without_named_secrets(value))

    def code(self, value: Any) -> str:
        """Return `value` as a span of code on one line, in which Markdown and HTML mean nothing."""
        value = map_texts(self._cleaned, value)
        is_plain = isinstance(value, str) and value.strip() and value.isprintable()
        text = value if is_plain else printable(json.dumps(value, ensure_ascii=False, default=str))
        if len(text) > LONGEST_VALUE:
            text = f"{text[:LONGEST_VALUE]}…"
        fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
        return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"

    def prose(self, text: str) -> str:
        return MARKUP.sub(r"\\\g<0>", printable(" ".join(self._cleaned(text).split())))

    def _cleaned(self, text: str) -> str:
        text = self._redactor.scrub(text)
        if _is_a_path(text):
            return _last_part(text)
        text = ADDRESS.sub("<address>", text)
        for folder in self._folders:
            text = re.sub(rf"{re.escape(folder)}(?![\w-])", "~/…", text)
        return PATH.sub(lambda found: _last_part(found[0]), text)

    def _is_of_a_built_in_reward(self, key: str) -> bool:
        model = self._config.models.get(key.split(".")[1]) if key.startswith("models.") else None
        return bool(model and model.function in BUILT_IN)


def _is_a_path(text: str) -> bool:
    is_absolute = text.startswith(("/", "~/")) and "\n" not in text
    return is_absolute and ("/" in text.partition(" ")[0][1:] or os.path.exists(Path(*Path(text).parts[:2])))


def _last_part(path: str) -> str:
    return "…/" + re.split(r"[/\\]", path.rstrip("/\\"))[-1].removeprefix("…")


def _without_texts(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _without_texts(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(_without_texts, value))
    return LEFT_OUT if isinstance(value, str) else value


def _without_named_secrets(value: Any) -> Any:
    """Hide what has a secret's name, also if it is a number or too short for the run's `Redactor`."""
    if not isinstance(value, dict):
        return value
    return {
        name: REDACTED if SECRET_NAME.search(str(name)) else _without_named_secrets(item)
        for name, item in value.items()
    }
