"""This module finds a run's secrets, and keeps them out of the settings that are stored or shown."""

import os
import re
from collections.abc import Iterator
from dataclasses import is_dataclass
from typing import Any

from conf.keys import as_of_the_run, leaves
from conf.redaction import REDACTED, SHORTEST_SECRET, SHORTEST_TOKEN, Redactor, map_texts
from conf.schema import Config
from conf.schema.setting import members, walk

SECRET_NAME = re.compile(
    r"(^|[_-])(token|secret|password|passwd|credentials?|authorization|auth_string|api[_-]?key|access[_-]key|private[_-]key)$",
    re.I,
)
TOKENIZERS_TOKEN = re.compile(r"(^|[_-])(bos|eos|pad|unk|sep|cls|mask|stop)[_-]token$", re.I)
URL_USER = re.compile(r"(?P<web>https?)?://(?P<user>[^/@\s:]*)(?::(?P<password>[^/@\s]*))?@", re.I)
URL_QUERY = re.compile(r"[?&](?:[\w-]*(?:token|key|secret|password|sig|signature))=([^&\s]+)", re.I)
# Settings that name a file, a folder, a model, a part of the workflow or a date. They hold no secret, except in a URL.
NAMING = re.compile(
    r"runtime\.(?!exp_name).*|data\.(chat_template|template_time)|plan\.calibrate_from|algorithm\.loss"
    r"|tasks\.[^.]+\.(eval_)?data_path"
    r"|models\.[^.]+\.(path|revision|function|sglang\.python|judge\.model)"
    r"|sandbox\.(backend|image|python|read_only)|rollout\.(tools|environment|agent|harbor|mcp_servers\.[^.]+\.(command|cwd))"
    r"|network\.(profile_script|library_dir)|workflow\.(?!\w+\.[^.]+\.args\.).*"
)
READ_BY_THE_POLICY = ("data.", "sampling.")
STORED_VARIABLE = re.compile(r"(?P<backslashes>\\*)\$\{oc\.env:(?P<name>[^}]+)\}")


def public_settings(config: Config) -> dict[str, Any]:
    """Return the settings as OmegaConf reads them back, with each secret replaced by its variable or by `REDACTED`."""
    variables = {value: name for name, value in (*os.environ.items(), *config.from_environment.items())}
    secrets = sorted(set(find_secrets(config).values()), key=len, reverse=True)
    with_choices = _with_choices(config)

    def clean(value: Any, key: str) -> Any:
        if isinstance(value, dict):
            return {name: clean(item, f"{key}.{name}".lstrip(".")) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [clean(item, key) for item in value]
        if not isinstance(value, str):
            return value
        is_public = key in with_choices or _is_a_name(key, value)
        return _stored_text(value, [] if is_public else secrets, variables)

    return dict(clean(_as_dict(config), ""))


def without_variables(stored: dict[str, Any], read_those_set: bool = False) -> dict[str, Any]:
    """Return stored settings with `REDACTED` for each `${oc.env:NAME}`, so that they load wherever NAME is unset."""

    def replace(match: re.Match[str]) -> str:
        backslashes = match["backslashes"]
        is_plain_text = len(backslashes) % 2 == 1
        if is_plain_text or (read_those_set and match["name"] in os.environ):
            return match[0]
        return backslashes[::2] + REDACTED

    return dict(map_texts(lambda text: STORED_VARIABLE.sub(replace, text), stored))


def escaped(text: str) -> str:
    """Return `text` so that OmegaConf takes no `${` in it for an interpolation."""
    return re.sub(r"(\\*)\$\{", lambda match: match[1] * 2 + r"\${", text)


def scrub(text: str, config: Config) -> str:
    return str(redactor_for(config).scrub(text))


def redactor_for(config: Config) -> Redactor:
    """Return the redactor of a run's messages. It spares a path from the environment, which messages must name."""
    names = _names(config)

    def is_a_place(value: str) -> bool:
        return value in config.from_environment.values() and (value in names or _is_a_path(value))

    return Redactor({label: secret for label, secret in find_secrets(config).items() if not is_a_place(secret)})


def redactor_for_the_policy(config: Config) -> Redactor:
    """Return the redactor of what tools and agents show the policy, which must change no ordinary text.

    It spares what the settings put into the prompt, and a short value that only its name makes a secret: a game may
    well show its `secret`, and a database's password may be `postgres`.
    """
    prompted = "\n".join(text for key, text in _texts(config) if as_of_the_run(key).startswith(READ_BY_THE_POLICY))
    named = {*config.from_environment.values(), *_named_by_rewards(config).values()}
    secrets = {}
    for label, secret in redactor_for(config).secrets.items():
        if secret not in prompted and (secret in named or len(secret) >= SHORTEST_TOKEN):
            secrets[label] = secret
    return Redactor(secrets)


def find_secrets(config: Config) -> dict[str, str]:
    """Return each secret under a label that outlasts its rotation: the setting or the variable that holds it."""
    names, with_choices = _names(config), _with_choices(config)
    texts = [(key, text) for key, text in _texts(config) if key not in with_choices and not _is_a_name(key, text)]
    candidates = [*_secrets_in(_as_dict(config), SHORTEST_SECRET)]
    for _, value in sorted(config.from_environment.items()):
        candidates.append(value)
        if value.lstrip().startswith(("{", "[", "'", '"')):  # `oc.decode` may have taken it apart
            candidates += [text for _, text in texts if text in value]
    labelled = []
    for secret in candidates:
        labelled += [(key, secret) for key, text in texts if secret in text][:1]
    labelled += _named_by_rewards(config).items()
    for variable, value in sorted(os.environ.items()):
        # A password such as `postgres` may also be a folder's name. Hiding it would break the run's paths.
        labelled += [(variable, one) for one in _secrets_in(value, SHORTEST_TOKEN, variable) if one not in names]
    secrets: dict[str, str] = {}
    for label, secret in labelled:
        if len(secret) >= SHORTEST_SECRET and REDACTED not in secret and secret not in secrets.values():
            while label in secrets:
                label += "+"
            secrets[label] = secret
    return secrets


def _named_by_rewards(config: Config) -> dict[str, str]:
    """Return the variables that services and judges take their keys from, whatever those are called."""
    models = config.models.values()
    names = [name for model in models for name in (model.judge.api_key_env, *model.call.headers_from_env.values())]
    return {name: os.environ[name] for name in names if name and name in os.environ}


def _stored_text(text: str, secrets: list[str], variables: dict[str, str]) -> str:
    """Return `text` with a stand-in for each secret. The rest is escaped, since it is no interpolation."""
    pieces = re.split(f"({'|'.join(map(re.escape, secrets))})", text) if secrets else [text]
    stored = ""
    for index, piece in enumerate(pieces):
        if index % 2 == 0:
            stored += escaped(piece)
        elif piece in variables:
            backslashes = stored[len(stored.rstrip("\\")) :]  # unless they are doubled, they escape what follows
            stored += f"{backslashes}${{oc.env:{variables[piece]}}}"
        else:
            stored += REDACTED
    return stored


def _as_dict(value: Any) -> Any:
    """Return a section as nested dicts, without the fields that are no settings."""
    if is_dataclass(value):
        return {member.name: _as_dict(getattr(value, member.name)) for member in members(value)}
    return {name: _as_dict(item) for name, item in value.items()} if isinstance(value, dict) else value


def _texts(config: Config) -> list[tuple[str, str]]:
    texts = [(path, value) for path, value in leaves(_as_dict(config)) if isinstance(value, str)]
    return [(".".join(part for part in path if isinstance(part, str)), text) for path, text in texts]


def _with_choices(config: Config) -> set[str]:
    """Return the settings that take one of a few published words, none of which can be a secret."""
    return {key for key, _, rules in walk(config) if rules.choices}


def _names(config: Config) -> str:
    return "\n".join(text for key, text in _texts(config) if _is_a_name(key, text))


def _is_a_name(key: str, value: str) -> bool:
    return bool(NAMING.fullmatch(as_of_the_run(key))) and "://" not in value


def _is_a_path(value: str) -> bool:
    return value.startswith("/") and os.path.exists(value)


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
            if not _is_a_path(value):  # the path of a file of credentials is none
                yield value.removeprefix("Bearer ")
        elif flag.startswith("--") and _names_a_secret(flag):
            yield argument
        else:
            yield from _secrets_in_urls(value, shortest_user)


def _names_a_secret(name: str) -> bool:
    return bool(SECRET_NAME.search(name)) and not TOKENIZERS_TOKEN.search(name)


def _secrets_in_urls(text: str, shortest_user: int) -> Iterator[str]:
    """Yield the secrets in the URLs of `text`. Over HTTP the user may be a token, while over ssh it is only a name."""
    yield from URL_QUERY.findall(text)
    for match in URL_USER.finditer(text):
        if match["password"]:
            yield match["password"]
        if match["web"] and len(match["user"]) >= (SHORTEST_TOKEN if match["password"] else shortest_user):
            yield match["user"]
