"""What is computed. Nothing here imports Prefect or Ray, and only the engines and losses import torch."""

from stages.batch import Batch, Ragged
from stages.stage import Context, stage

__all__ = ["Batch", "Context", "Ragged", "stage"]
