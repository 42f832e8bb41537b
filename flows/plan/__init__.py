"""Pure functions from the settings to one `Plan`. No torch, Ray or Prefect."""
