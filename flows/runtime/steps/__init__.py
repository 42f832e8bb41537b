"""What each kind of planned step does."""
