"""The graph orders the bound stages. Its edges follow from their columns, and from the weights that they use."""

from collections.abc import Iterable
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter

from conf.errors import Refusal, suggest
from flows.plan.types import Graph, StageNode
from stages.stage import Binding

PROMPT_COLUMNS = ("sample_id", "group_id", "prompt", "prompt_ids", "row", "open_reasoning")
COMPLETION_COLUMNS = (*PROMPT_COLUMNS, "response", "response_ids", "loss_mask")
DATA_COLUMNS = {"prompts": PROMPT_COLUMNS, "completions": COMPLETION_COLUMNS, "pairs": (*COMPLETION_COLUMNS, "chosen")}
DATA = "the data"


def build_graph(stages: list[Binding], data: str, sync: dict[str, str], given: tuple[str, ...] = ()) -> Graph:
    """Build the graph of `stages`. `given` are the columns that the runtime adds to those of the data."""
    replaced = {column for stage in stages if stage.role == "conversation" for column in stage.writes.values()}
    producer = _producers(stages, tuple(column for column in (*DATA_COLUMNS[data], *given) if column not in replaced))
    nodes: Graph = {}
    for index, stage in enumerate(stages):
        stage = replace(stage, reads=_available_reads(stage, producer))
        producers = tuple(dict.fromkeys(producer[col] for col in stage.reads.values() if producer[col] != DATA))
        earlier = _users_of_the_weights(stage, stages, index, sync) if stage.trains else []
        nodes[stage.name] = StageNode(stage, tuple(dict.fromkeys([*producers, *earlier])), producers)
    return _in_order(nodes)


def leading_to(graph: Graph, column: str) -> Graph:
    """Return the stages that `column` is made from, or none if an update is among them."""
    wanted = with_producers(graph, [name for name, node in graph.items() if column in node.stage.writes.values()])
    if any(graph[name].stage.trains for name in wanted):
        return {}
    return {name: node for name, node in graph.items() if name in wanted}


def with_producers(graph: Graph, stages: Iterable[str]) -> set[str]:
    """Return `stages`, and every stage that their columns are made from."""
    found = set(stages)
    for name in reversed(graph):
        if name in found:
            found.update(graph[name].producers)
    return found


def _producers(stages: list[Binding], given: tuple[str, ...]) -> dict[str, str]:
    producer = dict.fromkeys(given, DATA)
    for stage in stages:
        for column in stage.writes.values():
            if column in producer:
                other = producer[column] if producer[column] == DATA else f"stage '{producer[column]}'"
                raise Refusal(
                    f"The column '{column}' has two producers: {other} and stage '{stage.name}'. "
                    f"Give one another name with `rename: {{{column}: NEW_NAME}}`."
                )
            producer[column] = stage.name
    return producer


def _available_reads(stage: Binding, producer: dict[str, str]) -> dict[str, str]:
    for own, column in stage.reads.items():
        if column not in producer and own not in stage.optional:
            raise Refusal(
                f"Stage '{stage.name}' reads the column '{column}', which no stage writes. {suggest(column, producer)}"
            )
    return {own: column for own, column in stage.reads.items() if column in producer}


def _users_of_the_weights(update: Binding, stages: list[Binding], index: int, sync: dict[str, str]) -> list[str]:
    """Return the stages that precede `update`: the readers of its trainer or a receiver, and its earlier updates."""
    models = {update.model, *(receiver for receiver, source in sync.items() if source == update.model)}
    return [
        other.name
        for place, other in enumerate(stages)
        if other.model in models and (not other.trains or place < index)
    ]


def _in_order(nodes: Graph) -> Graph:
    """Sort `nodes` in the order of the workflow's file, as far as the edges allow."""
    try:
        TopologicalSorter({name: node.after for name, node in nodes.items()}).prepare()
    except CycleError as error:
        raise Refusal(
            f"The workflow has a cycle: {' -> '.join(error.args[1])}.\n"
            "A stage follows the stages whose columns it reads, and an update follows all readers of its weights."
        ) from error
    ordered: Graph = {}
    while len(ordered) < len(nodes):
        name = next(name for name, node in nodes.items() if name not in ordered and set(node.after) <= set(ordered))
        ordered[name] = nodes[name]
    return ordered
