"""The maths reward on the GSM8K test set, which is not shipped."""

import json
from pathlib import Path

import pytest

from stages.rewards.maths import math_reward

GSM8K = Path(__file__).parents[3] / "shared" / "data" / "gsm8k" / "test.jsonl"


@pytest.mark.skipif(not GSM8K.is_file(), reason="needs the GSM8K test set in ../shared/data/gsm8k")
def test_every_reference_answer_scores_one_and_none_with_its_result_changed():
    with GSM8K.open(encoding="utf-8") as lines:
        rows = [json.loads(line) for line in lines]
    assert len(rows) == 1319
    for row in rows:
        working, _, result = row["answer"].rpartition("####")
        changed = f" {int(result.replace(',', '')) + 1}"
        for before, after in ((working + "####", ""), ("The answer is", "."), (r"So it is $\boxed{", "}$.")):
            scores = [math_reward(row["question"], before + final + after, row) for final in (result, changed)]
            assert scores == [1, 0], (before, result)
