"""The gRPC server: sessions, the node cache, the batcher and the runner."""
