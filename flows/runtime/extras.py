"""What rewards said of each sample beside its score, for `samples/`."""

from flows.runtime.experience import Experience
from stages.batch import Batch
from stages.ops.reward import Extras


def with_extras(experience: Experience) -> Batch:
    """Every column of the round. If there are extras, they are one more, by the reward that gave them."""
    extras: list[dict[str, Extras]] = [{} for _ in experience.all_rows]
    for name, node in experience.graph.items():
        for record in experience.records(name) if node.stage.op == "score" else ():
            for row, given in zip(record.rows, record.outcome.state.get("extras", ()), strict=False):
                if given:
                    extras[row][str(node.stage.model)] = given
    batch = experience.everything()
    return batch.with_columns(extras=tuple(extras)) if any(extras) else batch
