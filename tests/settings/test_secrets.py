import json

import pytest

from conf.load import load_config, reload_config
from conf.secrets import public_settings, scrub

PATH = "/home/alexandra/postgres/data.jsonl"
TOKEN = "made-up-token-of-thirty-letters"


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("REMOTE", "ssh://alexandra@example.org"),
        ("REMOTE", "https://alexandra@example.org/repository.git"),
        ("DATABASE_URL", "postgresql://postgres:postgres@localhost"),
        ("DB_PASSWORD", "postgres"),
        ("SEARCH", "http://localhost/?sort_key=alexandra"),
        ("EOS_TOKEN", "<|endoftext|>"),
    ],
)
def test_an_ordinary_word_in_the_environment_changes_no_setting(monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    config = load_config([f"runtime.data_path={PATH}", "+models.reward.call.args.end='<|endoftext|>'"])
    stored = public_settings(config)
    assert PATH in scrub(f"cannot read {PATH}", config)
    monkeypatch.delenv(variable)
    assert reload_config(stored) == config


@pytest.mark.parametrize("user", [TOKEN, f"{TOKEN}:", f"{TOKEN}:x-oauth-basic", f"me:{TOKEN}"])
def test_a_token_in_a_url_is_hidden_in_either_place(monkeypatch, user):
    typed = load_config([f"runtime.data_path=https://{user}@example.org/data.jsonl"])
    assert TOKEN not in json.dumps(public_settings(typed))
    monkeypatch.setenv("INDEX_URL", f"https://{user}@example.org")
    assert TOKEN not in scrub(f"failed with {TOKEN}", load_config())
