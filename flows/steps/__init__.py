"""What each kind of planned step does. Plain code: `flows/episode.py` wraps it in Prefect tasks."""
