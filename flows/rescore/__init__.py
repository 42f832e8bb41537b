"""This package scores a run's stored samples with another reward, and shows what that changes."""
