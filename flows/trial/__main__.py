"""Make a few rollouts with a run's settings, and print each with its score."""

from flows.launch.arguments import run_command
from flows.launch.one_process import log_to_stderr
from flows.trial.command import main

if __name__ == "__main__":
    log_to_stderr()
    run_command(main)
