"""Train a reward model on pairs of a chosen and a rejected response."""

from flows.launch.launcher import train_command

if __name__ == "__main__":
    train_command("flows.reward_model", __doc__, workflow="reward_model")
