"""The gRPC server: its transport, the engine that batches frames, and its sessions."""
