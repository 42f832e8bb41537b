import json
from urllib.parse import quote

import pytest
from omegaconf import OmegaConf

from conf.errors import Refusal
from conf.load import as_yaml, load_config, reload_config
from conf.loading.compose import Sources
from conf.redaction import Redactor
from conf.secrets import public_settings, redactor_for_the_policy, scrub, without_variables
from conf.sweep import load_sweep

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


PLANTED = "pl4nted/k'ey+é ${x}"
ARGS = "models.reward.call.args"


def from_a_file(folder):
    (folder / "mine.yaml").write_text("mine: ${oc.env:FORGE}\nmodels: {reward: {call: {args: {a: 'x ${mine}'}}}}")
    return load_config(config_name=str(folder / "mine.yaml"))


def from_a_hydra_program(_):
    program = OmegaConf.create({"mine": "${oc.env:FORGE}", "rota": {ARGS: {"a": "${mine}"}}})
    return load_config(program.rota)


@pytest.mark.parametrize(
    "load",
    [
        lambda _: load_config([f"+{ARGS}.a=${{oc.env:FORGE}}"]),
        lambda _: load_config([f"+{ARGS}.a=${{oc.env:FORGE,none}}"]),
        lambda _: load_config({ARGS: {"a": [{"b": "me:${oc.env:FORGE}, and ${oc.env:FORGE}"}]}}),
        lambda _: load_config({ARGS: {"a": r"DOMAIN\\${oc.env:FORGE}"}}),
        lambda _: load_config({ARGS: {"name": "FORGE", "a": "${oc.env:${.name}}"}}),
        lambda _: load_config({"workflow.stages.reward.args": {"a": "${oc.env:FORGE}"}}),
        lambda _: load_config({"runtime.data_path": "https://example.org/${oc.env:FORGE}/rows.jsonl"}),
        lambda _: reload_config(public_settings(load_config()), [f"+{ARGS}.a=${{oc.env:FORGE}}"]),
        lambda _: load_sweep([f"+{ARGS}.a=plain,${{oc.env:FORGE}}"], Sources(), None)[1].config,
        from_a_file,
        from_a_hydra_program,
    ],
)
def test_a_value_from_the_environment_is_a_secret_and_is_read_again(monkeypatch, tmp_path, load):
    planted = PLANTED.removesuffix(" ${x}") if load is from_a_hydra_program else PLANTED
    monkeypatch.setenv("FORGE", planted)
    config = load(tmp_path)
    assert "pl4nted" in repr(config)
    monkeypatch.delenv("FORGE")  # where it came from is known without the variable
    stored = public_settings(config)
    shown = f"{planted} {planted!r} {json.dumps(planted)} {quote(planted, safe='')}"
    assert "pl4nted" not in json.dumps(stored) + as_yaml(config) + scrub(shown, config)
    with pytest.raises(Refusal, match="the variable FORGE, which is not set"):
        reload_config(stored)
    assert "<redacted>" in repr(reload_config(without_variables(stored)))
    monkeypatch.setenv("FORGE", planted)
    assert reload_config(stored) == config


@pytest.mark.parametrize(
    ("key", "value"),
    [
        (f"+{ARGS}.a", "0.000000125"),
        (f"+{ARGS}.a", "seven77"),
        ("models.policy.path", "someone/a-model"),
        ("models.reward.function", "my_rewards:score"),
        ("runtime.data_path", "/nowhere/rows.jsonl"),
        ("plan.calibrate_from", "/nowhere/a-run"),
        ("data.overlong", "truncate"),
    ],
)
def test_a_number_a_short_value_and_a_name_are_no_secrets(monkeypatch, key, value):
    monkeypatch.setenv("FORGE", value)
    config = load_config([f"{key}=${{oc.env:FORGE}}"])
    assert scrub(value, config) == value
    stored = public_settings(config)
    monkeypatch.delenv("FORGE")
    assert reload_config(stored) == config


def test_the_parts_of_a_decoded_variable_are_secrets(monkeypatch):
    monkeypatch.setenv("FORGE", f"{{access: {TOKEN}, tries: 3}}")
    config = load_config({f"{ARGS}.a": "${oc.decode:${oc.env:FORGE}}"})
    assert public_settings(config)["models"]["reward"]["call"]["args"] == {"a": {"access": "<redacted>", "tries": 3}}


@pytest.mark.parametrize("key", ["runtime.seed", "data.overlong"])
def test_a_refusal_does_not_quote_a_value_from_the_environment(monkeypatch, key):
    monkeypatch.setenv("FORGE", TOKEN)
    with pytest.raises(Refusal, match=f"{key}.*<redacted>"):
        load_config([f"{key}=${{oc.env:FORGE}}"])


def test_the_policy_still_reads_its_prompt_and_ordinary_words(monkeypatch):
    for name, value in {
        "FORGE": "a-short-key",
        "ROLE": "You are a helpful shopkeeper.",
        "DB_PASSWORD": "password",
    }.items():
        monkeypatch.setenv(name, value)
    config = load_config({ARGS: {"a": "${oc.env:FORGE}", "secret": "elephant"}, "data.system_prompt": "${oc.env:ROLE}"})
    text = "You are a helpful shopkeeper. The password is elephant."
    assert redactor_for_the_policy(config).scrub(f"{text} a-short-key") == f"{text} <redacted>"


def test_masking_is_undone_but_a_written_mask_gives_no_secret():
    redactor = Redactor({"KEY": TOKEN})
    value = {TOKEN: [f"Bearer {TOKEN}", (TOKEN.encode(), 1)], "guess": "<redacted:KEY>"}
    assert TOKEN not in repr(redactor.mask(value))
    assert redactor.unmask(redactor.mask(value)) == value
