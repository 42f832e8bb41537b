import os
from contextlib import suppress
from unittest import mock

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from conf.chatlearn.dialect import ChatLearnFiles
from conf.errors import Refusal
from conf.load import load_config, reload_config
from conf.secrets import public_settings

ONE_MODEL = "models:\n  policy:\n    num_gpu: 1\n"


def read(folder, **files):
    def plain(tree):
        return {key: plain(item) if isinstance(item, dict) else item.value for key, item in tree.items()}

    for name, text in files.items():
        (folder / f"{name}.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return plain(ChatLearnFiles(str(folder / "entry.yaml")).entry_file())


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("4", 4),
        ("1e-9", 1e-9),
        ("5e-6", 5e-6),
        ("True", True),
        ("true", True),
        ("None", None),
        ("[1,2]", [1, 2]),
        ("oss://b/k", "oss://b/k"),
        ("2**3", "2**3"),
    ],
)
def test_a_default_and_a_variable_are_typed_alike(tmp_path, monkeypatch, text, value):
    monkeypatch.setenv("given", text)
    found = read(tmp_path, entry=f"a: ${{lacking:{text}}}\nb: ${{given:other}}\nc: ${{lacking}}\nd: x/${{given}}")
    assert found == {"a": value, "b": value, "c": None, "d": f"x/{text}"}
    assert type(found["a"]) is type(value)


def test_the_including_file_wins_then_later_includes_and_mappings_merge(tmp_path):
    found = read(
        tmp_path,
        entry="includes: [first.yaml, second.yaml]\nown: 1\nown: 2\ndeep: {a: entry}",
        first="include: root.yaml\nown: 0\nlater: first\ndeep: {a: first, b: first}",
        second="include: root.yaml\nlater: second\ndeep: {c: second}",
        root="base: &base {x: 1, y: 1}\nuse: {y: 2, <<: *base}",
    )
    assert (found["own"], found["later"], found["use"]) == (2, "second", {"x": 1, "y": 2})
    assert found["deep"] == {"a": "entry", "b": "first", "c": "second"}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows(tmp_path, encoding):
    assert read(tmp_path, entry="a:\r\n  b:\xa0é\r\n".encode(encoding)) == {"a": {"b": "é"}}


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"entry": "include: a.yaml", "a": "include: entry.yaml"}, "cycle: entry.yaml -> a.yaml -> entry.yaml"),
        ({"entry": "\ninclude: gone.yaml"}, "entry.yaml, line 2 names .*gone.yaml', and there is no such file"),
        ({"entry": "include: ${lacking}"}, "variable 'lacking', which is not set"),
        ({"entry": BOMB}, "aliases.*50,000 values"),
        ({"entry": "a: &a [*a]"}, "aliases.*32 levels"),
        ({"entry": "a: " + "[" * 2000}, "nests more than 32 deep"),
        ({"entry": "a: !!python/object/apply:os.getcwd []"}, "Only plain values"),
        ({"entry": "a:\n\tb: 1"}, "line 2 is not YAML"),
        ({"entry": "- a"}, "not a ChatLearn configuration"),
        ({"entry": b"a: 1\nb: \xe9"}, "line 2: the byte 0xE9"),
    ],
)
def test_a_broken_file_is_refused_with_its_cause(tmp_path, files, message):
    with pytest.raises(Refusal, match=message):
        read(tmp_path, **files)


def test_includes_that_fan_out_are_read_once(tmp_path):
    files = {f"f{n}": f"includes: [{f'f{n + 1}.yaml, ' * 9}]\nk{n}: 1" for n in range(20)}
    assert len(read(tmp_path, entry="include: f0.yaml", f20="", **files)) == 20


@settings(max_examples=8)
@given(
    st.lists(st.sampled_from(["${oc.env:HOME}", "${runtime.seed}", "${", "}", "\\", "__import__('os')", "é"])).map(
        lambda parts: "x" + "".join(parts)
    )
)
@pytest.mark.slow
def test_a_variable_stays_text_through_loading_and_storage(tmp_path, text):
    (tmp_path / "entry.yaml").write_text(ONE_MODEL + "    load: ${name}\nruntime:\n  exp_name: ${name}")
    with mock.patch.dict(os.environ, name=text):
        config = load_config([f"chatlearn={tmp_path}/entry.yaml"])
    for one in (config, reload_config(public_settings(config))):
        assert (one.runtime.exp_name, one.models["policy"].path, one.models["reference"].path) == (text,) * 3


KEYS = st.text("abc", min_size=1, max_size=2)
TREES = st.dictionaries(
    KEYS,
    st.recursive(st.integers(-99, 99) | st.booleans() | KEYS, lambda inner: st.dictionaries(KEYS, inner), max_leaves=6),
)


@settings(max_examples=40)
@given(TREES, st.randoms())
def test_a_tree_dealt_out_over_includes_reads_as_the_whole(tmp_path, tree, random):
    def dealt(tree):
        hands = [{}, {}, {}]
        for key, item in tree.items():
            if isinstance(item, dict):
                for hand, part in zip(hands, dealt(item), strict=True):
                    hand[key] = part
            else:
                winner = random.randrange(3)
                hands[winner][key] = item
                for hand in hands[:winner]:
                    hand[key] = "overridden"
        return hands

    first, second, own = dealt(tree)
    entry = yaml.safe_dump({**own, "includes": ["first.yaml", "second.yaml"]})
    assert read(tmp_path, entry=entry, first=yaml.safe_dump(first), second=yaml.safe_dump(second)) == tree


@settings(max_examples=150)
@given(st.lists(st.sampled_from([*"[]{}:,-&*!\"'\t\n\0", "a", " ", "<<: ", "${a", "include: ", "a: ", "1e999"])))
def test_any_text_is_read_or_refused(tmp_path, pieces):
    with suppress(Refusal):
        assert isinstance(read(tmp_path, entry="".join(pieces)), dict)
