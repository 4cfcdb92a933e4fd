"""Labelled footage: plain sequence folders, and the benchmarks as they are downloaded."""

from gatrack_model.datasets.finding import find_sequences
from gatrack_model.datasets.sequence import Labels, Sequence

__all__ = ["Labels", "Sequence", "find_sequences"]
