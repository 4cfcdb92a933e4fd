"""gRPC and access. Protobuf stops here."""
