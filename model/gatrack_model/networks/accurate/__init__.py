"""The `accurate` model: SAM 2.1 on search crops."""
