"""Keeps tokens and keys out of everything that is stored or shown."""

import os
import re
from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import Any

from conf.schema import Config

REDACTED = "<redacted>"
SHORTEST_SECRET = 8  # a shorter value, such as `1` or `true`, would match all over the text
SHORTEST_TOKEN = 20  # a shorter word before the `@` of a URL in the environment is a user's name
SECRET_NAME = re.compile(
    r"(^|[_-])(token|secret|password|passwd|credentials?|authorization|auth_string|api[_-]?key|access[_-]key|private[_-]key)$",
    re.I,
)
TOKENIZERS_TOKEN = re.compile(r"(^|[_-])(bos|eos|pad|unk|sep|cls|mask|stop)[_-]token$", re.I)
URL_USER = re.compile(r"(?P<web>https?)?://(?P<user>[^/@\s:]*)(?::(?P<password>[^/@\s]*))?@", re.I)
URL_QUERY = re.compile(r"[?&](?:[\w-]*(?:token|key|secret|password|sig|signature))=([^&\s]+)", re.I)
# Settings that name a file, a model or a part of the workflow. A word in one is no secret, unless it is a URL.
NAMING = re.compile(
    r"runtime\.(?!exp_name).*|data\.chat_template|models\.\w+\.(path|function|sglang\.python)"
    r"|rollout\.(tools|environment|agent)|network\.(profile_script|library_dir)|workflow\.(?!\w+\.\w+\.args\.).*"
)


def public_settings(config: Config) -> dict[str, Any]:
    """The settings as OmegaConf reads them back, with each secret replaced by its variable or by `REDACTED`."""
    secrets = find_secrets(config)

    def stand_in(secret: str) -> str:
        return f"${{oc.env:{secrets[secret]}}}" if secrets[secret] else REDACTED

    def clean(value: Any, key: str) -> Any:
        if isinstance(value, dict):
            return {name: clean(item, f"{key}.{name}".lstrip(".")) for name, item in value.items()}
        if isinstance(value, list):
            return [clean(item, key) for item in value]
        if not isinstance(value, str):
            return value
        text = re.sub(r"(\\*)\$\{", lambda match: match[1] * 2 + r"\${", value)  # text is not an interpolation
        return text if _is_a_name(key, value) else _replace(text, secrets, stand_in)

    return dict(clean(asdict(config), ""))


def scrub(text: str, config: Config) -> str:
    return _replace(text, find_secrets(config), lambda _: REDACTED)


def find_secrets(config: Config) -> dict[str, str | None]:
    """From each secret, longest first, to the environment variable that holds it, if one does."""
    settings, variables = asdict(config), {value: name for name, value in os.environ.items()}
    # A password such as `postgres` may also be a folder's name. Hiding it would break the run's paths.
    names = "\n".join(_names_in(settings, ""))
    around = {secret for secret in _secrets_in(dict(os.environ), SHORTEST_TOKEN) if secret not in names}
    return {
        secret: variables.get(secret)
        for secret in sorted({*_secrets_in(settings, SHORTEST_SECRET), *around}, key=len, reverse=True)
        if len(secret) >= SHORTEST_SECRET and secret != REDACTED
    }


def _replace(text: str, secrets: dict[str, str | None], stand_in: Callable[[str], str]) -> str:
    """In one pass, so that no secret is looked for in another's stand-in."""
    return re.sub("|".join(map(re.escape, secrets)), lambda match: stand_in(match[0]), text) if secrets else text


def _is_a_name(key: str, value: str) -> bool:
    return bool(NAMING.fullmatch(key)) and "://" not in value


def _names_in(value: Any, key: str) -> Iterator[str]:
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _names_in(item, f"{key}.{name}".lstrip("."))
    elif isinstance(value, list):
        for item in value:
            yield from _names_in(item, key)
    elif isinstance(value, str) and _is_a_name(key, value):
        yield value


def _secrets_in(value: Any, shortest_user: int, name: str = "") -> Iterator[str]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _secrets_in(item, shortest_user, str(key))
    elif isinstance(value, list):
        for flag, item in zip(["", *value], value, strict=False):  # `--api-key KEY`
            yield from _secrets_in(item, shortest_user, str(flag) if str(flag).startswith("--") else "")
    elif isinstance(value, str):
        flag, _, argument = value.partition("=")
        if _names_a_secret(name):
            if not (value.startswith("/") and os.path.exists(value)):  # the path of a file of credentials is none
                yield value.removeprefix("Bearer ")
        elif flag.startswith("--") and _names_a_secret(flag):
            yield argument
        else:
            yield from _secrets_in_urls(value, shortest_user)


def _names_a_secret(name: str) -> bool:
    return bool(SECRET_NAME.search(name)) and not TOKENIZERS_TOKEN.search(name)


def _secrets_in_urls(text: str, shortest_user: int) -> Iterator[str]:
    """Over HTTP a token may stand in the place of the user. Over ssh and the like, that is only a name."""
    yield from URL_QUERY.findall(text)
    for match in URL_USER.finditer(text):
        if match["password"]:
            yield match["password"]
        if match["web"] and len(match["user"]) >= (SHORTEST_TOKEN if match["password"] else shortest_user):
            yield match["user"]
