"""Settings, processes, metrics and logs."""
