"""Fine-tune a policy on given responses."""

from flows.launch.launcher import train_command

if __name__ == "__main__":
    train_command("flows.sft", __doc__, workflow="sft")
