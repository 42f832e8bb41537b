"""Measure a policy's mean reward and pass@k, without training."""

from flows.launch.launcher import train_command

if __name__ == "__main__":
    train_command("flows.evaluate", __doc__, workflow="evaluate")
