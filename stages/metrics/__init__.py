"""These modules measure a rank: its memory, speed and packets, and its profile."""
