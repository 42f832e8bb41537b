"""Train a policy by GRPO: each response is measured against its group, with no critic."""

from flows.launch.launcher import train_command

if __name__ == "__main__":
    train_command("flows.grpo", __doc__, workflow="grpo")
