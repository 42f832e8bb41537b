"""This package computes. It imports neither Prefect nor Ray, and only its engines and losses import torch."""

from stages.batch import Batch, Ragged
from stages.ops.registry import built_in
from stages.stage import Context, stage

__all__ = ["Batch", "Context", "Ragged", "built_in", "stage"]
