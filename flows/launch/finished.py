"""Refuses a launch that asks something new of a finished run, which would otherwise end with the stored results."""

from conf.errors import Refusal
from conf.schema import Config
from flows.launch.pinning import with_pinned_template
from flows.launch.run_data import evaluated_paths, held_out_paths, read_run_data, setting_of, tokenizer_owner
from flows.launch.steering import Steering
from flows.plan.types import Plan
from flows.store.code import Shipment


def require_nothing_new(config: Config, plan: Plan, steering: Steering) -> None:
    past = steering.past
    if not plan.trains:
        _require_the_same_evaluation(config, plan, steering)
        return
    for phase, path in held_out_paths(config).items():
        if held_out_paths(past.config).get(phase) != path:
            raise Refusal(
                f"runtime.{setting_of(phase)} would have no effect: the run in '{past.directory.path}' is finished. "
                "Raise runtime.num_episode too, or evaluate its export with `python -m flows.evaluate`."
            )


def _require_the_same_evaluation(config: Config, plan: Plan, steering: Steering) -> None:
    """An evaluation is nothing but its scores, so they must be those of the code and the rows as they are now."""
    past = steering.past
    pinned, _ = with_pinned_template(config, steering.pins())
    data = read_run_data(pinned, tokenizer_owner(plan), evaluated_paths(config, plan), trains=False)
    changes = [f"{file} was edited" for file in Shipment(config, past.directory).edited()]
    for setting, fingerprint in data.fingerprints().items():
        if past.metadata["data"].get(setting) != fingerprint:
            changes.append(f"runtime.{setting} holds other rows")
    if changes:
        raise Refusal(
            f"The evaluation in '{past.directory.path}' is finished, and its scores are out of date: {changes[0]}.\n"
            "To evaluate again, choose a new runtime.output_dir."
        )
