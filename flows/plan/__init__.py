"""The planner turns settings into one `Plan` by pure functions. It imports neither torch, Ray nor Prefect."""
