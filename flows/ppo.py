"""Train a policy by PPO, with a reference, a reward and a critic."""

from flows.launch.launcher import train_command

if __name__ == "__main__":
    train_command("flows.ppo", __doc__, workflow="ppo")
