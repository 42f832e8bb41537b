"""The estimates say how much memory a plan needs and how long an episode takes."""
