"""Keeps tokens and keys out of everything that is stored or shown."""

import os
import re
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from conf.schema import Config

REDACTED = "<redacted>"
SHORTEST_SECRET = 8  # a shorter value, such as `1` or `true`, would match all over the text
SECRET_NAME = re.compile(
    r"(^|[_-])(token|secret|password|passwd|credentials?|authorization|auth_string|api[_-]?key|access[_-]key|private[_-]key)$",
    re.I,
)
URL_SECRETS = re.compile(
    r"://(?:[^/@\s:]*:)?([^/@\s]+)@|[?&](?:[\w-]*(?:token|key|secret|password|sig|signature))=([^&\s]+)", re.I
)


def public_settings(config: Config) -> dict[str, Any]:
    """The settings as OmegaConf reads them back, with each secret replaced by its variable or by `REDACTED`."""
    secrets = find_secrets(config)

    def clean(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: clean(item) for key, item in value.items()}
        if isinstance(value, list):
            return [clean(item) for item in value]
        if not isinstance(value, str):
            return value
        text = re.sub(r"(\\*)\$\{", lambda match: match[1] * 2 + r"\${", value)  # text is not an interpolation
        for secret, variable in secrets.items():
            text = text.replace(secret, f"${{oc.env:{variable}}}" if variable else REDACTED)
        return text

    return dict(clean(asdict(config)))


def scrub(text: str, config: Config) -> str:
    for secret in find_secrets(config):
        text = text.replace(secret, REDACTED)
    return text


def find_secrets(config: Config) -> dict[str, str | None]:
    """From each secret, longest first, to the environment variable that holds it, if one does."""
    variables = {value: name for name, value in os.environ.items()}
    found = {*_secrets_in(asdict(config)), *_secrets_in(dict(os.environ))}
    return {
        secret: variables.get(secret)
        for secret in sorted(found, key=len, reverse=True)
        if len(secret) >= SHORTEST_SECRET and secret != REDACTED
    }


def _secrets_in(value: Any, name: str = "") -> Iterator[str]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _secrets_in(item, str(key))
    elif isinstance(value, list):
        for flag, item in zip(["", *value], value, strict=False):  # `--api-key KEY`
            yield from _secrets_in(item, str(flag) if str(flag).startswith("--") else "")
    elif isinstance(value, str):
        flag, _, argument = value.partition("=")
        if SECRET_NAME.search(name):
            yield value
        elif flag.startswith("--") and SECRET_NAME.search(flag):
            yield argument
        else:
            yield from (match[1] or match[2] for match in URL_SECRETS.finditer(value))
