"""This module decides which environment variables a service or a judge gets its keys from."""

import os

import httpx

from conf.schema import ModelConfig
from conf.schema.reward import OPENAI_KEY

OPENAI_BASE_URL = "OPENAI_BASE_URL"
OPENAI_HOST = "api.openai.com"  # its regions are below it, such as eu.api.openai.com


def key_variable(settings: ModelConfig) -> str | None:
    """Return the variable whose key a judge is sent: the one that the user has named, or OpenAI's for its own host."""
    has_own_header = any(header.lower() == "authorization" for header in settings.call.headers_from_env)
    if has_own_header or not (settings.url and settings.judge.rubric):
        return None
    if settings.judge.api_key_env:
        return settings.judge.api_key_env
    if os.environ.get(OPENAI_KEY, "").strip() and _takes_openais_key(settings.url):
        return OPENAI_KEY
    return None


def variables_of(settings: ModelConfig) -> list[str]:
    """Return the variables that a worker needs in order to send the same keys as this process would."""
    names, key = list(settings.call.headers_from_env.values()), key_variable(settings)
    if key:
        names += [key, OPENAI_BASE_URL]
    return names


def _takes_openais_key(url: str) -> bool:
    """Return whether `url` may get OPENAI_API_KEY. Scheme and port count: another one is another listener."""
    try:
        judge = httpx.URL(url)
        if judge.scheme == "https" and judge.port is None and f".{judge.host}".endswith(f".{OPENAI_HOST}"):
            return True
        base = httpx.URL(os.environ.get(OPENAI_BASE_URL, "").strip())
    except httpx.InvalidURL:
        return False
    return (judge.scheme, judge.host, judge.port) == (base.scheme, base.host, base.port)
