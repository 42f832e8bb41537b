"""config -> graph -> placement -> memory -> schedule -> Plan."""

from conf.check import check_batch_sizes
from conf.errors import Refusal
from conf.schema import Config
from flows.plan.binding import bind_stages
from flows.plan.estimate import estimate
from flows.plan.graph import build_graph, leading_to
from flows.plan.memory import Memory
from flows.plan.models import resolve_models, sampler_differs
from flows.plan.parts import divide_episode
from flows.plan.placement import place
from flows.plan.residency import sequence_phases
from flows.plan.schedule import schedule
from flows.plan.shapes import find_shape
from flows.plan.types import Graph, Hardware, Plan
from flows.plan.verify import verify
from flows.plan.work import list_work
from stages.ops.registry import find_op


def compile_plan(config: Config, hardware: Hardware) -> Plan:
    graphs = stage_graphs(config, hardware.device)
    stages = [node.stage for graph in graphs.values() for node in graph.values()]
    placement = place(resolve_models(stages, config, hardware.device), config)
    shapes = {
        name: shape
        for name, placed in placement.models.items()
        if placed.slots and (shape := find_shape(placed.spec.settings))
    }
    memory = Memory(placement, shapes, config, hardware)
    sequences, at_rest = sequence_phases(list_work(graphs, placement, config), memory, config)
    phases, peaks = {}, {}
    for phase, sequence in sequences.items():
        graph, before = graphs.get(phase, {}), frozenset() if phase == "start" else at_rest
        phases[phase] = schedule(sequence, before, memory, graph, config)
        peaks[phase] = verify(phases[phase], graph, memory, before, at_rest)
    totals = estimate(phases, peaks, memory, config, hardware)
    parts = divide_episode(phases["train"], graphs["train"], placement)
    return Plan(config.workflow.name, hardware, placement, graphs, phases, parts, at_rest, totals)


def stage_graphs(config: Config, device: str) -> dict[str, Graph]:
    workflow, differs = config.workflow, sampler_differs(config, device)
    train = build_graph(bind_stages(workflow.stages, config, differs), workflow.data, workflow.sync)
    held_out = build_graph(bind_stages(workflow.eval, config, differs), workflow.data, workflow.sync)
    if not train and not held_out:
        raise Refusal(
            f"The workflow '{workflow.name}' has no stages. Its file starts with `# @package _global_` and has "
            "them under `workflow: stages:`."
        )
    for name, node in held_out.items():
        if node.stage.trains:
            raise Refusal(f"Stage '{name}' updates a model, so it cannot be part of the evaluation.")
    if train:
        check_batch_sizes(config)
    for node in (*train.values(), *held_out.values()):
        if check := find_op(node.stage.op).check:
            check(config)
    return {"train": train, "eval": held_out or leading_to(train, "score")}
