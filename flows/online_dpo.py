"""Train a policy by DPO on its own responses, ranked by a reward."""

from flows.launch.launcher import train_command

if __name__ == "__main__":
    train_command("flows.online_dpo", __doc__, workflow="online_dpo")
