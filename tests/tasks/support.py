import json
from pathlib import Path

REWARDS = Path(__file__).with_name("rewards.py")
GRPO = ["workflow=grpo", "workflow.samples_per_prompt=2", "runtime.offload=never", "algorithm.kl_coef=0"]


def write(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def reward(name):
    return [f"+models.{name}.function={REWARDS}:{name}", f"models.{name}.num_cpu=1"]


def two_tasks(folder):
    """`spell` has scores under 1 and `count` scores in the hundreds."""
    spell = write(folder / "spell.jsonl", [{"prompt": f"spell {n}", "letter": "aeio"[n % 4]} for n in range(10)])
    count = write(folder / "count.jsonl", [{"prompt": f"count {n}", "modulus": 3 + n} for n in range(6)])
    return [
        *(*reward("letters"), *reward("length"), *reward("odd")),
        *(f"+tasks.spell.data_path={spell}", "tasks.spell.rewards={letters:1,odd:0.5}", "tasks.spell.share=3"),
        *(f"+tasks.count.data_path={count}", "tasks.count.rewards={length:1}", "tasks.count.share=1"),
    ]


def held_out(folder):
    return [f"tasks.{task}.eval_data_path={folder / task}.jsonl" for task in ("spell", "count")]


def levels(folder, count=12):
    """A third of the prompts always pass, and a third never do."""
    rows = [{"prompt": f"p{n}", "level": ("easy", "hard", "fair")[n % 3]} for n in range(count)]
    data = write(folder / "levels.jsonl", rows)
    rule = ["models.reward.path=null", f"models.reward.function={REWARDS}:by_level", "models.reward.num_cpu=1"]
    return [f"runtime.data_path={data}", "data.curriculum=pass_rate", *rule]
