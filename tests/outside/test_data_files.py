"""Public data sets, as their authors published them."""

from pathlib import Path

import pytest

from tests.data.support import examples, load

FOLDER = Path(__file__).parents[3] / "shared" / "data"
pytestmark = pytest.mark.skipif(not FOLDER.is_dir(), reason="the data sets are not beside this checkout")


@pytest.mark.parametrize(
    ("name", "count", "start"),
    [
        ("gsm8k/train.jsonl", 7473, "Natalia sold"),
        ("gsm8k/test.jsonl", 1319, "Janet"),
        ("movie-snippets", 10605, "The Rock is"),
        ("imdb-pairs/train_paired.tsv", 3414, "Long, boring"),
        ("imdb-pairs/dev_paired.tsv", 490, "I saw this"),
        ("bench/review_prompts.jsonl", 256, "This movie was"),
    ],
)
def test_they_load_as_prompts_with_nothing_named(name, count, start):
    data = load(FOLDER / name)
    assert (len(data), data.notes) == (count, [])
    assert data.examples([0])[0].prompt.startswith(start)


@pytest.mark.parametrize(("held_out", "count"), [(False, 1707), (True, 245)])
def test_the_reviews_load_as_pairs(held_out, count):
    pairing = ("workflow=reward_model", "data.pair_by=batch_id", "data.prefer=Sentiment:Positive")
    pairs = examples(load(FOLDER / "imdb-pairs", *pairing, held_out=held_out))
    assert len(pairs) == count
    assert all(one.row["Sentiment"] == "Positive" and one.prompt + one.responses[0] == one.row["text"] for one in pairs)
