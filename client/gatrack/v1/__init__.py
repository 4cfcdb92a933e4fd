"""The gatrack.v1 contract: stubs from scripts/generate-stubs, and its table of errors."""
