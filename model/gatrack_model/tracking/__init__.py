"""The algorithm for one frame, in NumPy and with no I/O."""
