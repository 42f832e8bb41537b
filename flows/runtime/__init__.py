"""The training loop, and what it works with. No Ray or Prefect."""
