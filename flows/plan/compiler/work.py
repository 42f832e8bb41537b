"""`list_work` lists what each phase has to do, in order, before any offload is decided."""

from dataclasses import dataclass

from conf.errors import Refusal, suggest
from conf.schema import Config
from flows.plan.compiler.placement import transport
from flows.plan.steps import DriverStep, ModelStep, ModelStepKind, RunStep, Step, SyncStep, is_update
from flows.plan.types import Graph, Holding, Placed, Placement, Slot, StageNode


@dataclass(frozen=True)
class Work:
    step: Step  # its `after` has only what the data and the weights demand
    needs: frozenset[Holding]
    places: frozenset[Slot]


def list_work(graphs: dict[str, Graph], placement: Placement, config: Config) -> dict[str, list[Work]]:
    trainers = [placed for placed in placement.models.values() if placed.spec.trains]
    saved = trainers + [placed for placed in _receivers(placement) if placed.spec.sync_policy.is_checkpointed]
    loaded = sorted(placement.models.values(), key=lambda placed: (not placed.spec.in_server, not placed.spec.trains))
    start = []
    for placed in loaded:
        owner = (f"load.{placed.spec.shares}",) if placed.spec.shares else ()
        start.append(_model_work("load", placed, placement, owner))
        if placed in saved:
            start.append(_model_work("restore", placed, placement, (start[-1].step.id,)))
    for placed in _receivers(placement):
        involved = (placed.spec.name, placed.spec.source)
        after = tuple(work.step.id for work in start if work.step.model in involved)
        start.append(sync_work(placed, placement, config, after))
    return {
        "start": start,
        "train": _episode(graphs["train"], placement, config),
        "eval": _evaluation(graphs["eval"], placement, config),
        "save": [_model_work("save", placed, placement) for placed in saved],
        "export": [work for placed in _exported(trainers, config) for work in _export(placed, placement, config)],
    }


def sync_work(receiver: Placed, placement: Placement, config: Config, after: tuple[str, ...] = ()) -> Work:
    name, source = receiver.spec.name, placement.source_of(receiver)
    how = transport(receiver, source, config)
    step = SyncStep(id=f"sync.{name}", model=name, after=after, source=source.spec.name, transport=how)
    needs = placement.needs(name, "weights") | placement.needs(source.spec.name, "weights")
    return Work(step, needs, receiver.places | source.places)


def _receivers(placement: Placement) -> list[Placed]:
    """Return the synced models, with SGLang last: its weights do not survive an offload, so nothing may follow."""
    receivers = [placed for placed in placement.models.values() if placed.spec.source]
    return sorted(receivers, key=lambda placed: placed.spec.in_server)


def _episode(graph: Graph, placement: Placement, config: Config) -> list[Work]:
    works = [_run(node, placement) for node in graph.values()]
    for receiver in _receivers(placement):
        updates = [index for index, work in enumerate(works) if is_update(work.step)]
        last = max(index for index in updates if works[index].step.model == receiver.spec.source)
        sync = sync_work(receiver, placement, config, (works[last].step.id,))
        comes_last = receiver.spec.in_server or receiver.spec.staleness  # one that runs ahead is busy until then
        works.insert(len(works) if comes_last else last + 1, sync)
    return works


def _evaluation(graph: Graph, placement: Placement, config: Config) -> list[Work]:
    before, after = [], []
    for placed in _receivers(placement):
        used = any(node.stage.model == placed.spec.name for node in graph.values())
        if used and placed.spec.sync_policy.is_synced_for_evaluation:
            before += [_model_work("set_aside", placed, placement), sync_work(placed, placement, config)]
            after.append(_model_work("put_back", placed, placement))
    return [*before, *(_run(node, placement) for node in graph.values()), *after]


def _run(node: StageNode, placement: Placement) -> Work:
    stage = node.stage
    if stage.model is None:
        return Work(DriverStep(id=stage.name, stage=stage.name, after=node.after), frozenset(), frozenset())
    step = RunStep(id=stage.name, stage=stage.name, model=stage.model, trains=stage.trains, after=node.after)
    needs = placement.needs(stage.model, "weights", "optimizer" if stage.trains else "kv_cache")
    return Work(step, needs, placement.models[stage.model].places)


def _model_work(kind: ModelStepKind, placed: Placed, placement: Placement, after: tuple[str, ...] = ()) -> Work:
    name = placed.spec.name
    needs = placement.needs(name, "weights")
    if kind != "export":
        needs |= placement.needs(name, "optimizer")
    if kind == "load":
        needs |= placement.needs(name, "kv_cache")
    return Work(ModelStep(id=f"{kind}.{name}", kind=kind, model=name, after=after), needs, placed.places)


def _export(placed: Placed, placement: Placement, config: Config) -> list[Work]:
    before = [_model_work("rewind", placed, placement)] if config.runtime.export_best else []
    return [*before, _model_work("export", placed, placement, tuple(work.step.id for work in before))]


def _exported(trainers: list[Placed], config: Config) -> list[Placed]:
    names = {placed.spec.name: placed for placed in trainers}
    wanted = config.workflow.export
    if wanted and wanted not in names:
        raise Refusal(f"workflow.export is '{wanted}', which this workflow does not train. {suggest(wanted, names)}")
    return [names[wanted]] if wanted else trainers[:1]
