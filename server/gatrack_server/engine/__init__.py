"""Admitting frames, and batching their crops across sessions."""
