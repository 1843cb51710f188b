"""Decompositions of operators for which PyTorch has none, or one that does more work."""

from tilewright.frontends.torch.rules import counting, distances, embeddings, layers, training  # noqa: F401
from tilewright.frontends.torch.rules.table import RULES

__all__ = ["RULES"]
