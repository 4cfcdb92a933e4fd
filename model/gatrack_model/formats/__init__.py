"""The files that hold models and labels."""
