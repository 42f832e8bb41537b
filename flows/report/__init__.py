"""What a run shows: progress, trackers, artifacts and the HTML report."""
