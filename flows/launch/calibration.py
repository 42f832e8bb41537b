"""This module reads a machine's speed and its data's lengths from the run in `plan.calibrate_from`."""

from dataclasses import replace
from statistics import fmean, median
from typing import Any

from conf.errors import Refusal
from conf.keys import with_settings
from conf.schema import Config
from conf.tasks import training_paths
from flows.analysis.times import measured_steps, steady_episodes
from flows.plan.estimates.fetching import fetch_configs
from flows.plan.estimates.fitting import fit_factors
from flows.plan.estimates.lengths import Lengths, Seen, length_limits
from flows.plan.estimates.timing import Calibration, episode_seconds, memory_of, samples_dynamically
from flows.plan.hardware import plan_for
from flows.plan.types import Hardware, Plan
from flows.report.history import History
from flows.store.continuity import stored_config
from flows.store.directory import RunDirectory

ENGINES = {"sglang": "sglang", "sampler": "torch"}  # `auto` might choose another engine here than the run had


def calibrate(config: Config, hardware: Hardware, stored: dict[str, Any] | None = None) -> Calibration | None:
    """Return the calibration. `stored` is what this run found at an earlier start, since the other may be gone."""
    path = config.plan.calibrate_from
    if not path:
        return None
    if stored and stored["run"] == path:
        return replace(Calibration(**stored), seen=Seen(**stored["seen"]))
    try:
        return _read(RunDirectory(path), hardware.device)
    except Refusal as refusal:
        raise Refusal(f"plan.calibrate_from: {refusal}") from None


def _read(directory: RunDirectory, device: str) -> Calibration:
    run = History(directory)
    hardware = run.plan["hardware"]
    if hardware["device"] != device:
        raise Refusal(f"'{directory.path}' ran on {hardware['device']}, and says nothing of a plan for {device}.")
    episodes = steady_episodes(run.metrics, run.steps)
    if not (episodes and run.settings["workflow"]["stages"]):
        raise Refusal(f"'{directory.path}' has no finished training episode whose steps were all timed.")
    engines = {f"models.{name}.engine": ENGINES.get(one["engine"], "auto") for name, one in run.plan["models"].items()}
    config = with_settings(stored_config(directory), engines)
    fetch_configs(config)
    plan = plan_for(config, Hardware.from_json(hardware))
    if unknown := memory_of(plan, config).unknown:
        path = plan.models[unknown[0]].spec.settings.path
        raise Refusal(f"'{directory.path}' used the model '{path}', whose config.json is not at hand.")
    own = {step.id for step in plan.episode}
    measured = {step: seconds for step, seconds in measured_steps(episodes).items() if step in own}
    if missing := set(plan.graphs["train"]) - set(measured):
        raise Refusal(f"'{directory.path}' has no time for the stage '{min(missing)}'.")

    lengths, seen = _lengths(config, plan, episodes)
    rounds = fmean(metrics.get("rounds", 1) for metrics, _ in episodes) if samples_dynamically(plan) else 1.0
    measured |= {step.id: measured[step.id] / rounds for step in plan.parts.rollout if step.id in measured}
    calibration = Calibration(str(directory.path), seen, fit_factors(plan, config, lengths, measured), rounds=rounds)
    in_steps = episode_seconds(plan, config, dict.fromkeys(own, 0.0) | measured, calibration)
    return replace(calibration, between_steps_s=max(median(row["seconds"] for row, _ in episodes) - in_steps, 0.0))


def _lengths(config: Config, plan: Plan, episodes: list[tuple[dict, list[dict]]]) -> tuple[Lengths, Seen]:
    """Return the measured lengths. A prompt's is what is left of the tokens that the first update computed."""
    update = next(node.stage for node in plan.graphs["train"].values() if node.stage.trains)
    spec, runtime = plan.models[str(update.model)].spec, config.runtime
    footprint = memory_of(plan, config).footprints[spec.name]
    ranks = [rank for _, steps in episodes for step in steps if step["id"] == update.name for rank in step["ranks"]]
    tokens = sum(rank["tokens"] for rank in ranks if rank["rank"] % spec.replica_size == 0)
    per_sample = tokens / len(episodes) / runtime.num_training_epoch / runtime.sample_per_episode
    limit, data = length_limits(config)[1], str(training_paths(config))
    sampled = [metrics for metrics, _ in episodes if metrics.get("response_length")]
    if not sampled:  # given responses, which the record does not tell from their prompts
        half = max(per_sample / (3 if config.workflow.data == "pairs" else 2), 1)
        lengths = Lengths(half, min(half, limit), limit)
        return lengths, Seen(data, half, lengths.end_chance)
    response = min(fmean(metrics["response_length"] for metrics in sampled), limit)
    sharing = min(config.workflow.samples_per_prompt, runtime.train_micro_batch_size) if footprint.packed else 1
    lengths = Lengths(max((per_sample - response) * sharing, 1), response, limit)
    return lengths, Seen(data, lengths.prompt, None if config.sampling.ignore_eos else lengths.end_chance)
