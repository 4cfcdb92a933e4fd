"""Files, folders and cameras, as frames."""
