"""Run any workflow, your own too: workflow=NAME, with --config-dir for its folder."""

from flows.launch.launcher import train_command

if __name__ == "__main__":
    train_command("flows.train", __doc__)
