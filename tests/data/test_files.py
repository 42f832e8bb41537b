"""Formats, encodings and sources."""

import bz2
import gzip
import json
import lzma
import random
from contextlib import suppress

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from conf.errors import Refusal
from stages.data import arrow, json_files
from stages.data.rows import MAX_ROW_CHARACTERS
from tests.data.support import chat, examples, load, prompts, saved, table

ROWS = [
    {"prompt": "What is 3, plus 4?", "answer": "007"},
    {"prompt": 'Say "hi"; to José\nagain', "answer": "1,000"},
    {"prompt": "one\u2028line", "answer": "1.50"},
]
CSV, LINES = table(ROWS), "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
SAVED_AS = {
    "bom.jsonl": LINES.encode("utf-8-sig"),
    "utf16.jsonl": LINES.replace("\n", "\r\n").encode("utf-16"),
    "marked.jsonl": ("\ufeff" + LINES).encode("utf-16-be"),
    "gaps.json": "\n \n" + LINES.replace("\n", "\n\n{}\n"),
    "keys.jsonl": LINES.replace('"prompt"', '" Prompt"', 1).replace('"answer"', '"ANSWER"'),
    "array.jsonl": json.dumps(ROWS),
    "indented.txt": json.dumps(ROWS, indent=2),
    "objects.json": "\n".join(json.dumps(row, indent=1) for row in ROWS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}, indent=1),
    "pandas.json": json.dumps({key: {at: row[key] for at, row in enumerate(ROWS)} for key in ROWS[0]}),
    "split.json": json.dumps({"columns": list(ROWS[0]), "data": [list(row.values()) for row in ROWS]}),
    "lists.json": json.dumps({key: [row[key] for row in ROWS] for key in ROWS[0]}),
    "quick.jsonl.bz2": bz2.compress(LINES.encode(), 1),
    "packed.bin": gzip.compress(LINES.encode()),
    "decomposed.jsonl": LINES.replace("é", "e\u0301"),
    "excel.csv": CSV.encode("utf-8-sig"),
    "packed.CSV.gz": gzip.compress(CSV.encode()),
    "unicode.txt": table(ROWS, delimiter="\t").encode("utf-16"),
    "semicolons.csv": table(ROWS, delimiter=";", lineterminator="\r", quoting=1),
    "declared.csv": "sep=|\r\n" + table(ROWS, delimiter="|"),
    "header.csv": CSV.replace("prompt,answer", " PROMPT ,Answer,,") + ",\r\n,,,\r\n",
    "title.csv": "My questions,\r\n,\r\n" + CSV,
    "named_title.csv": "Question\r\n\r\n" + CSV,
    "export.csv": "Exported by,me\r\nOn,Monday\r\n" + CSV,
    "padded.csv": table(ROWS, quoting=1).replace('","', '", "'),
    "joined.csv": table(ROWS[:1]) + table(ROWS[1:]),
}


@pytest.mark.parametrize("name", SAVED_AS)
def test_a_file_as_people_save_it_reads_as_the_clean_one(tmp_path, name):
    data = load(saved(tmp_path / name, SAVED_AS[name]))
    assert [{"prompt": one.prompt, **one.row} for one in examples(data)] == ROWS
    assert data.fingerprint == load(saved(tmp_path / "clean.jsonl", ROWS)).fingerprint


PROSE = [
    ["Given a context, question, and rubric, grade it"],
    ["Write a poem", "Given a context, question, and rubric, grade it", "Be brief, be kind, be clear, be quick"],
    ["Define: input, output, text.", "Name a colour"],
    ["What is this called?", "", "Question", "Why rain?"],
]


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("text", "encoding", "byte"),
    [("Grüße aus München", "cp1252", "FC"), ("Kraków", "cp1250", "F3"), ("мир", "cp866", "AC"), ("苹果", "gbk", "")],
)
def test_a_code_page_is_named_and_never_guessed(tmp_path, text, encoding, byte, line_end):
    texts = ["Nothing but plain words. " * 4000] * 15 + [text]
    file = saved(tmp_path / "a.csv", line_end.join(["prompt", *texts]).encode(encoding))
    with pytest.raises(Refusal, match=rf"a.csv, line 17: the byte 0x{byte}.* is not utf-8.*data\.encoding"):
        load(file)
    named = load(file, f"data.encoding={encoding}")
    assert (prompts(named), named.notes) == (texts, [])


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le"])
def test_wide_text_needs_its_mark_or_its_name(tmp_path, encoding):
    file = saved(tmp_path / "a.txt", "one\ntwo".encode(encoding))
    with pytest.raises(Refusal, match=r"line 1: the byte 0x00.*data\.encoding"):
        load(file)
    assert prompts(load(file, f"data.encoding={encoding}")) == ["one", "two"]


def test_a_byte_order_mark_outweighs_the_encoding_that_another_file_needs(tmp_path):
    files = [saved(tmp_path / f"{name}.txt", "café".encode(name)) for name in ("cp1252", "utf-8-sig", "utf-32")]
    assert prompts(load(files, "data.encoding=cp1252")) == ["café"] * 3


def test_a_byte_that_the_named_code_page_lacks_has_its_line(tmp_path):
    with pytest.raises(Refusal, match="line 2: the byte 0x81 is not cp1252"):
        load(saved(tmp_path / "a.txt", b"caf\xe9\n\x81"), "data.encoding=cp1252")


def test_parquet_gives_the_ids_of_json_and_a_malformed_row_has_its_line(tmp_path):
    """A row's ids must not depend on the file's format, as they would if Parquet's lists arrived as arrays."""
    rows = [{"prompt": chat("Hi"), "tags": ["a", "b"]}, {"prompt": chat("1+1", "2", "And 2+2?")}]
    rows[1]["prompt"][0]["name"] = "ann"  # Parquet gives the other messages a null for it
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    files = [saved(tmp_path / "a.jsonl", rows), saved(tmp_path / "a.json", json.dumps(rows)), tmp_path / "a.parquet"]
    loaded = [load(file, model="random:llama") for file in files]
    assert len({data.fingerprint for data in loaded}) == 1
    for data in [*loaded, load(saved(tmp_path / "a.csv", table(rows)), model="random:llama")]:
        assert data.batch([0, 1])["prompt_ids"].tolist() == loaded[0].batch([0, 1])["prompt_ids"].tolist()
    assert loaded[2].batch([0])["row"] == ({"tags": ["a", "b"]},)
    with pytest.raises(Refusal, match=r"bad\.jsonl, line 3: it is not JSON"):
        load(saved(tmp_path / "bad.jsonl", '{"prompt": "a"}\n\n{"prompt": "b\n{"prompt": "c"}'))


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.txt", '[INST] Hi, you; there \r\n\r\n"Quoted", he said\n', ["[INST] Hi, you; there", '"Quoted", he said']),
        ("a.txt", '1\t-0.5\t"Good" it was\n2\t3\t"Unclosed\n', ['"Good" it was', '"Unclosed']),
        ("a.csv", "Prompt\nOne, two\nThree, question\n", ["One, two", "Three, question"]),
        ("a.csv", 'prompt\n"One, two"\n"a\nb"\n', ["One, two", "a\nb"]),
        ("a.csv", "My list\nprompt\nOne\n", ["One"]),
        *(("a.txt", "\n".join(lines), list(filter(None, lines))) for lines in PROSE),
        ("a.txt", "prompt,answer\na,1\nb,2", ["a", "b"]),
        ("a.json", '["a", "b"]', ["a", "b"]),
        ("a.jsonl", [{"prompt": 12}, {"prompt": "a"}, {"prompt": chat("b")}], ["12", "a", chat("b")]),
        ("a.jsonl", [chat("a", "b"), chat("c")], [chat("a"), chat("c")]),
    ],
)
def test_plain_and_unusual_files(tmp_path, name, content, expected):
    assert prompts(load(saved(tmp_path / name, content))) == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", 'prompt,answer\n"a\nb",1\nc, d,2\n', "line 4: it has 3 cells for 2 columns"),
        ("a.csv", 'prompt,answer\na,1\n"b,2\nc,3\n', "line 3: a quoted cell does not end"),
        ("a.csv", "prompt,Prompt\na,b", "2 columns are named 'prompt'"),
        ("a.csv", "id,kind,body\n1,question,a\n", "'id', 'kind', 'body'.\nSet data.prompt_key"),
        ("a.csv", "prompt,answer\n", "No row of"),
        ("a.json", '[\n{"prompt": "a"},\n{"prompt": b}]', "line 3: it is not JSON"),
        ("a.json", '[{"prompt": "a"},\n{"prompt": "b"}', "no closing"),
        ("a.jsonl", '{"prompt": "a"}\n{"text": "b"}', "line 2: it has no prompt in 'prompt'"),
        ("a.jsonl", '{"prompt": "\\ud83d"}', "half of a surrogate pair"),
        ("a.jsonl", '{"prompt": "éé"}\n'.encode() + b'{"prompt": "\xff"}', "line 2: the byte 0xFF is not utf-8"),
        ("a.jsonl", '{"prompt": "a", "x": ' + "[" * 70 + "]" * 70 + "}", "more than 64 deep"),
        ("a.json", "[" * 100_000, "more than 64 deep"),
        ("a.gz", gzip.compress(LINES.encode(), mtime=0)[:-12], "cannot be read"),
        ("a.parquet", b"PAR1 cut short", "damaged Parquet"),
        ("a.csv", "prompt\na\n".encode("utf-8-sig") + "café".encode("cp1252"), "line 3: the byte 0xE9 is not utf-8"),
        ("a.bin", b"\x89PNG\r\n\x1a\n" + bytes(100), "neither text nor Parquet"),
        ("a.xlsx", b"PK\x03\x04", "save the sheet as CSV"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_broken_file_is_refused_with_its_cause(tmp_path, name, content, message):
    with pytest.raises(Refusal, match=message):
        load(saved(tmp_path / name, content))


@pytest.mark.parametrize(("name", "start"), [("a.txt", ""), ("a.json", '[{"prompt": "'), ("a.csv", 'prompt,b\n"')])
def test_an_endless_row_is_refused(tmp_path, name, start):
    with pytest.raises(Refusal, match="more than 16,777,216 characters"):
        load(saved(tmp_path / name, start + "a" * (MAX_ROW_CHARACTERS + 1)))


OVER_THE_LIMIT = {
    "a.parquet": lambda file, text: pq.write_table(pa.table({"prompt": ["a", text]}), file, compression="none"),
    "a.arrow": lambda file, text: _write_arrow(pa.table({"prompt": ["a", text]}), file),
    "wrapped.json": lambda file, text: saved(file, json.dumps({"data": [{"prompt": "a"}, {"prompt": text}]}, indent=1)),
    "one_column.csv": lambda file, text: saved(file, f'prompt\n"{text}"'),
    "two_cells.csv": lambda file, text: saved(file, f'prompt,b\n"{text[: 2**23]}","{text[2**23 :]}"'),
    "a.csv.gz": lambda file, text: saved(file, gzip.compress(f'prompt\n"{text}"'.encode(), 1)),
}


@pytest.mark.parametrize("name", OVER_THE_LIMIT)
def test_the_limit_on_a_row_holds_in_every_format(tmp_path, name):
    OVER_THE_LIMIT[name](tmp_path / name, ("a" * 1023 + "\n") * (MAX_ROW_CHARACTERS // 1024 + 1))
    with pytest.raises(Refusal, match=r"(row|line) 2: the row has more than 16,777,216 characters"):
        load(tmp_path / name)


@pytest.mark.parametrize("layout", ["wrapped", "indented", "pandas"])
def test_one_object_may_hold_more_than_a_row_may(tmp_path, layout):
    texts = [f"{number} " + "a" * 10_000 for number in range(2000)]
    held = (
        {"prompt": dict(enumerate(texts))} if layout == "pandas" else {"v": 1, "data": [{"prompt": t} for t in texts]}
    )
    content = json.dumps(held, indent=1 if layout == "indented" else None)
    assert prompts(load(saved(tmp_path / "a.json", content))) == texts
    with pytest.raises(Refusal, match="not JSON"):
        load(saved(tmp_path / "a.json", content[:-9]))


def _write_arrow(table, file):
    with pa.ipc.new_file(file, table.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")) as writer:
        writer.write(table)


def _repeated(text, count):
    return pa.DictionaryArray.from_arrays(pa.array([0] * count), pa.array([text]))


BOMBS = {
    "gzip": lambda file: file.write_bytes(gzip.compress(b"\n" * 10**7) * 1000),
    "bzip2": lambda file: file.write_bytes(bz2.compress(b"a\n" * 10**6) * 5000),
    "xz": lambda file: file.write_bytes(lzma.compress(b"a" * 10**7) * 1000),
    "parquet text": lambda file: pq.write_table(
        pa.table({"prompt": _repeated("a" * 2**19, 2**14)}), file, compression="zstd", store_schema=False
    ),
    "parquet messages": lambda file: pq.write_table(
        pa.table(
            {
                "prompt": pa.ListArray.from_arrays(
                    [0, 2**14], pa.StructArray.from_arrays([_repeated("a" * 2**19, 2**14)], ["content"])
                )
            }
        ),
        file,
        compression="zstd",
        store_schema=False,
    ),
    "parquet rows": lambda file: pq.write_table(pa.table({"prompt": pa.nulls(10**8)}), file, row_group_size=10**8),
    "arrow buffer": lambda file: _write_arrow(pa.table({"prompt": ["a" * 10**8]}), file),
    "arrow dictionary": lambda file: _write_arrow(pa.table({"prompt": _repeated("a" * 2**19, 2**14)}), file),
}


@pytest.mark.parametrize("kind", BOMBS)
def test_a_small_file_that_stands_for_gigabytes_is_refused(tmp_path, kind):
    BOMBS[kind](tmp_path / "data")
    with pytest.raises(Refusal, match="expands to over 200 times"):
        load(tmp_path / "data")


def test_a_large_row_group_is_never_held_whole(tmp_path, monkeypatch):
    blobs = [[{"bytes": random.Random(seed).randbytes(20_000)}] for seed in range(4000)]
    pq.write_table(pa.table({"images": blobs}), file := tmp_path / "a.parquet", write_batch_size=16)
    before, held = pa.total_allocated_bytes(), []
    monkeypatch.setattr(arrow, "_check", lambda *_: held.append(pa.total_allocated_bytes() - before))
    with file.open("rb") as content:
        arrow.check_parquet(content, file.stat().st_size, None)
    assert 0 < max(held) < file.stat().st_size / 2


def test_an_arrow_file_reads_as_its_rows(tmp_path):
    _write_arrow(pa.Table.from_pylist(ROWS), tmp_path / "a.arrow")
    assert load(tmp_path / "a.arrow").fingerprint == load(saved(tmp_path / "a.jsonl", ROWS)).fingerprint


def test_skipped_rows_are_counted(tmp_path):
    data = load(saved(tmp_path / "a.jsonl", '{"prompt": "a"}\n{oops\n{"prompt": "", "id": 3}'), "data.bad_rows=skip")
    assert prompts(data) == ["a"]
    assert "Skipped 2 bad row(s) of 3" in data.notes[0]
    assert "a.jsonl, line 3" in data.notes[0]


def test_folders_globs_and_mixes(tmp_path):
    for name, text in {"train-1.txt": "a\nb\nc\nd", "train-2.txt": "e", "test.txt": "t", "README.txt": "no"}.items():
        saved(tmp_path / name, text)
    assert prompts(load(tmp_path)) == list("abcde")
    assert "test.txt" in load(tmp_path).notes[0]
    assert prompts(load(tmp_path, held_out=True)) == ["t"]
    assert prompts(load(tmp_path / "t*.txt", "data.limit=3")) == list("tab")
    both = [tmp_path / "train-1.txt", tmp_path / "train-2.txt"]
    assert prompts(load(both, "data.mix=[2,1]")) == list("aebced")
    assert load(both).fingerprint == load(tmp_path).fingerprint != load(both[::-1]).fingerprint
    with pytest.raises(Refusal, match=r"data\.mix"):
        load(both, "data.mix=[1]")


@pytest.mark.parametrize("name", ["data/trian.jsonl", "data/trian", "gone/train.jsonl", "train", "a/b/c"])
def test_a_mistyped_file_is_not_looked_for_on_the_hub(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    with pytest.raises(Refusal, match=f"no such file or folder: '{name}'"):
        load(name)


def test_a_hub_data_set_by_config_and_split(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    (folder := tmp_path / "set").mkdir()
    splits = [{"split": split, "path": f"{split}.jsonl"} for split in ("train", "test")]
    saved(folder / "README.md", f"---\nconfigs: {json.dumps([{'config_name': 'main', 'data_files': splits}])}\n---\n")
    for split in ("train", "test"):
        saved(folder / f"{split}.jsonl", [{"question": f"{split} {number}"} for number in range(2)])
    assert prompts(load(f"hub:{folder}:main")) == ["train 0", "train 1"]
    assert prompts(load(f"hub:{folder}:main", held_out=True)) == ["test 0", "test 1"]
    assert prompts(load(f"hub:{folder}:main@train[1:]", held_out=True)) == ["train 1"]
    with pytest.raises(Refusal, match="did not give its split 'dev'"):
        load(f"hub:{folder}:main@dev")


CELLS = st.text(st.sampled_from([*"ab1 ,;|\"'\\[]{}\t\né漢😀\u2028\x85", "0"]), min_size=1).filter(str.strip)


@settings(max_examples=60)
@given(
    st.lists(st.fixed_dictionaries({"prompt": CELLS, "answer": CELLS}), min_size=1, max_size=6),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from(["\n", "\r\n"]),
    st.integers(1, 9),
)
def test_any_rows_survive_every_format(tmp_path, monkeypatch, rows, encoding, line_end, block):
    monkeypatch.setattr(json_files, "BLOCK", block)  # so that rows straddle the blocks
    files = {
        "a.jsonl": "\n".join(json.dumps(row, ensure_ascii=False) for row in rows),
        "a.json": json.dumps(rows, indent=block % 2 or None),
        **{f"{at}.csv": table(rows, delimiter=one, lineterminator="\n") for at, one in enumerate(",;\t")},
    }
    for name, text in files.items():
        data = load(saved(tmp_path / name, text.replace("\n", line_end).encode(encoding)))
        assert [{"prompt": one.prompt, **one.row} for one in examples(data)] == rows, name


VALUES = st.recursive(
    st.none() | st.booleans() | st.floats() | st.sampled_from(["", "a", "user", "assistant", 1]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["role", "content", "text"]), inner),
    max_leaves=6,
)
COLUMNS = st.sampled_from("prompt messages instruction history system tools chosen rejected response score".split())  # noqa: SIM905


@settings(max_examples=150)
@given(
    st.binary(max_size=40)
    | st.text('prompt,;"\n\t[]{}:').map(lambda text: "prompt" + text)
    | st.lists(st.dictionaries(COLUMNS, VALUES, max_size=4), max_size=3),
    st.sampled_from(["a.jsonl", "a.csv", "a.txt"]),
    st.sampled_from(["ppo", "sft", "dpo"]),
)
def test_any_content_is_read_or_refused(tmp_path, content, name, workflow):
    with suppress(Refusal):
        assert len(load(saved(tmp_path / name, content), f"workflow={workflow}", "data.bad_rows=skip"))
