"""A session's lifetime, its snapshots, and the stores that keep them."""
