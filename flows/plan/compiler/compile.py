"""`compile_plan` goes from the settings to a graph, a placement, a model of memory, a schedule and the `Plan`."""

from conf.check import check_batch_sizes
from conf.errors import Refusal
from conf.schema import Config
from conf.schema.rollout import PROMPT_OF_THE_ENVIRONMENT
from conf.schema.task import TaskConfig
from conf.tasks import check_tasks, each_task, naming_task
from flows.plan.compiler.benchmarks import with_benchmarks
from flows.plan.compiler.binding import bind_stages, given_inputs
from flows.plan.compiler.graph import build_graph, leading_to
from flows.plan.compiler.models import resolve_models, sampler_differs
from flows.plan.compiler.parts import divide_after_a_round, divide_episode
from flows.plan.compiler.placement import place
from flows.plan.compiler.residency import sequence_phases
from flows.plan.compiler.rounds import plan_rounds, rollout_first, with_correction
from flows.plan.compiler.schedule import schedule
from flows.plan.compiler.spare_passes import with_old_logprobs_in_updates, with_references_from_the_sampler
from flows.plan.compiler.turns import require_turns
from flows.plan.compiler.verify import verify, verify_rounds
from flows.plan.compiler.work import Work, list_work
from flows.plan.estimates.estimate import estimate
from flows.plan.estimates.memory import Memory
from flows.plan.estimates.recomputation import choose_recomputation
from flows.plan.estimates.shapes import find_shapes
from flows.plan.types import Graph, Hardware, Plan, Rounds
from stages.batch import TASK
from stages.engines.requests import TOKEN_VERSIONS
from stages.images.spans import IMAGE_SPANS
from stages.ops.registry import find_op
from stages.own_loss import check_loss
from stages.stage import Binding


def compile_plan(config: Config, hardware: Hardware) -> Plan:
    graphs = stage_graphs(config, hardware)
    stages = [node.stage for graph in graphs.values() for node in graph.values()]
    placement = place(resolve_models(stages, config, hardware), config)
    if rounds := plan_rounds(graphs["train"], placement, config):
        graphs["train"] = rollout_first(graphs["train"], rounds)
    shapes = find_shapes(placed.spec for placed in placement.models.values())
    placement = choose_recomputation(placement, shapes, config, hardware)
    memory = Memory(placement, shapes, config, hardware)
    works = list_work(graphs, placement, config)
    sequences, at_rest, round_steps = sequence_phases(works, memory, config, len(rounds.stages) if rounds else 0)
    phases, peaks = {}, {}
    for phase, sequence in sequences.items():
        graph, before = graphs.get(phase, {}), frozenset() if phase == "start" else at_rest
        cuts = _cuts(sequence, rounds, round_steps) if rounds and phase == "train" else []
        phases[phase] = schedule(sequence, before, memory, graph, config, cuts)
        peaks[phase] = verify(phases[phase], graph, memory, before, at_rest)
    totals = estimate(phases, peaks, memory, config, hardware)
    if rounds:
        parts = divide_after_a_round(phases["train"], round_steps)
        verify_rounds(parts, rounds, graphs["train"], memory, at_rest)
    else:
        parts = divide_episode(phases["train"], graphs["train"], placement)
    return Plan(config.workflow.name, hardware, placement, graphs, phases, parts, at_rest, totals, rounds)


def stage_graphs(config: Config, hardware: Hardware) -> dict[str, Graph]:
    check_tasks(config)
    workflow, differs = config.workflow, sampler_differs(config, hardware)
    stages = bind_stages(workflow.stages, config, differs)
    if config.samples_in_rounds:
        stages = bind_stages(with_correction(workflow.stages, stages), config, differs)
    stages = with_old_logprobs_in_updates(stages, config)
    if config.algorithm.recompute_logprobs == "auto" and not differs:
        stages = with_references_from_the_sampler(stages, config, hardware)
    given = (TOKEN_VERSIONS,) if config.sampling.tokens_per_round else ()
    of_data = tuple(name for name, is_given in ((TASK, config.tasks), (IMAGE_SPANS, config.has_images)) if is_given)
    train = build_graph(stages, workflow.data, workflow.sync, given + of_data)
    held_out = build_graph(bind_stages(workflow.eval, config, differs), workflow.data, workflow.sync, of_data)
    if not train and not held_out:
        raise Refusal(
            f"The workflow '{workflow.name}' has no stages. Its file starts with `# @package _global_` and has "
            "them under `workflow: stages:`."
        )
    for name, node in held_out.items():
        if node.stage.trains:
            raise Refusal(f"Stage '{name}' updates a model, so it cannot be part of the evaluation.")
    require_turns([node.stage for node in (train or held_out).values()], config)
    if train:
        check_batch_sizes(config)
    _run_checks([node.stage for node in (*train.values(), *held_out.values())], config)
    _check_curricula(train, config)
    held_out = held_out or leading_to(train, "score")
    if config.has_held_out_rows:
        _check_evaluation([node.stage for node in held_out.values()], [node.stage for node in train.values()], given)
    return {"train": train, "eval": with_benchmarks(train, held_out, config, hardware)}


def _check_evaluation(held_out: list[Binding], train: list[Binding], only_in_training: tuple[str, ...]) -> None:
    for stage in held_out:
        if set(only_in_training) & set(stage.reads.values()):
            raise Refusal(
                f"Stage '{stage.name}' reads '{TOKEN_VERSIONS}', which an evaluation lacks: it samples whole "
                "responses. Give the evaluation stages of its own, in workflow.eval."
            )
        if stage.model and (lacking := {*given_inputs(stage.model, train)} - {*given_inputs(stage.model, held_out)}):
            raise Refusal(
                f"'{stage.model}' gets the input '{min(lacking)}' in training, and would be evaluated without it. "
                "Add the stage that writes that column to workflow.eval."
            )


def _run_checks(stages: list[Binding], config: Config) -> None:
    loss_inputs, tasks = [], each_task(config)
    for stage in stages:
        op = find_op(stage.op)
        for task, alone in tasks.items():
            if op.check and _has_a_part_in(stage, alone, config.tasks.get(task)):
                with naming_task(config, task):
                    op.check(alone)
        if op.loss_inputs:
            loss_inputs.append(set(op.loss_inputs(stage)))
    if loss_inputs:
        check_loss(config, loss_inputs)


def _has_a_part_in(stage: Binding, alone: Config, task: TaskConfig | None) -> bool:
    """Return whether a task's settings must suit `stage`. Another task may be why the plan has that stage."""
    if task is None:
        return True
    return alone.rollout.is_multi_turn if stage.role == "conversation" else not (stage.trains and task.share == 0)


def _check_curricula(train: Graph, config: Config) -> None:
    if not (train and config.has_curriculum):
        return
    is_scored = any("score" in node.stage.writes.values() for node in train.values())
    if not is_scored or config.workflow.samples_per_prompt < 2:
        raise Refusal(
            "data.curriculum=pass_rate needs the scores of several responses to each prompt. "
            + ("Set workflow.samples_per_prompt to 2 or more." if is_scored else "This workflow scores none.")
        )
    for task, alone in each_task(config).items():
        if alone.has_curriculum and alone.runtime.data_path == PROMPT_OF_THE_ENVIRONMENT:
            fix = f"tasks.{task}.data.curriculum=none" if task else "runtime.data_path to rows for its `reset`"
            raise Refusal(
                f"data.curriculum has no rows to choose from, since the environment gives each prompt. Set {fix}."
            )
    if config.runtime.num_data_epochs:
        raise Refusal(
            "runtime.num_data_epochs cannot say when a run with data.curriculum ends, since a pass then has any "
            "number of prompts. Set runtime.num_episode."
        )


def _cuts(sequence: list[Work], rounds: Rounds, round_steps: int) -> list[int]:
    """Return the places where the rows change: after a round, and around a generation of partial rollouts."""
    generation = next(index for index, work in enumerate(sequence) if work.step.id == rounds.generation)
    return [round_steps, generation, generation + 1] if rounds.tokens_per_round else [round_steps]
