"""Scoring any tracker on labelled sequences."""
