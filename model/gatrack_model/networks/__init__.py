"""The networks of the four model families, in PyTorch."""
