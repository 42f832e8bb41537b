"""Train a policy by DPO or IPO, on pairs of a chosen and a rejected response."""

from flows.launch.launcher import train_command

if __name__ == "__main__":
    train_command("flows.dpo", __doc__, workflow="dpo")
