"""What two runs are compared by."""

from collections import Counter

from flows.store.samples import read_samples

TIMING = ("seconds", "tokens_per_second", "mfu", "idle_share", "slot_idle_share", "pool_idle_share")


def metrics_of(directory):
    return [{name: value for name, value in row.items() if name not in TIMING} for row in directory.metrics.read()]


def outcome_of(directory):
    """Everything that must be the same however often the run was interrupted."""
    samples = {file.name: file.read_bytes() for file in (directory.path / "samples").glob("*.jsonl")}
    export = {file.name: file.read_bytes() for file in directory.export.glob("*.safetensors")}
    assert export
    return {"metrics": metrics_of(directory), "samples": samples, "export": export}


def computed_twice(directory):
    """Stages other than updates, which a replay repeats by design."""
    counts = Counter(
        (step["episode"], step["phase"], step.get("eval_set") or step.get("round"), step["stage"])
        for step in directory.steps.read()
        if step["kind"] == "run" and step["source"] == "computed" and not step.get("skipped")
        if not step["stage"].endswith("update")
    )
    return [key for key, count in counts.items() if count > 1]


def responses(directory, episode, phase="train"):
    return [sample["response_ids"] for sample in read_samples(directory.path, phase, episode)]
