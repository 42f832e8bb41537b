"""Runs any workflow: `python -m flows.train workflow=NAME +experiment=NAME [key=value ...]`.

This is the only training loop. A new run, a resumed one and one that has just lost a worker all go through it
from the top: stages that the journal has are not computed again, and updates that the weights hold are skipped.
"""

import time

from flows.launch.launcher import train_command
from flows.runtime.results import export_model, record_baseline, record_episode, record_the_end
from flows.runtime.run import Run


def train(run: Run) -> None:
    run.workers.wait_until_ready()
    run.perform("start", run.episode - 1)  # load, restore the last checkpoint, sync
    if _baseline_is_due(run):
        record_baseline(run, run.perform("eval", 0, run.held_out_data()))
    elif _is_untrained(run) and "baseline" in run.directory.metadata():
        run.replay_evaluation(0)
    run.clock = time.monotonic()
    for episode in range(run.next_episode, run.last_episode + 1):
        run.episode = max(run.episode, episode)
        trained = run.perform("train", episode, run.episode_data(episode))
        if episode not in run.history:
            evaluated = run.perform("eval", episode, run.held_out_data()) if _evaluation_is_due(run, episode) else None
            record_episode(run, trained, evaluated)
        elif any(name.startswith("eval_") for name in run.history[episode]):
            run.replay_evaluation(episode)
        run.checkpointer.save_if_due(episode, run.history[episode])
    run.checkpointer.wait()
    export_model(run)
    record_the_end(run)


def _evaluation_is_due(run: Run, episode: int) -> bool:
    interval = run.config.runtime.eval_episode_interval
    return run.held_out is not None and (episode == run.last_episode or episode % interval == 0)


def _baseline_is_due(run: Run) -> bool:
    wanted = run.config.runtime.eval_at_start and run.held_out is not None
    is_settled = run.history and "baseline" in run.directory.metadata()  # until then, missing rewards may be filled in
    return wanted and _is_untrained(run) and not is_settled


def _is_untrained(run: Run) -> bool:
    return bool(run.worker_state.applied) and not any(run.worker_state.applied.values())


if __name__ == "__main__":
    train_command("flows.train", "Runs any workflow, your own too: workflow=NAME, with --config-dir for its folder.")
