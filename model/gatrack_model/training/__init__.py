"""Training the `fast` model from stills and sequences."""
