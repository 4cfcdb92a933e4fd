"""Networks, crop geometry, the tracking step, training and evaluation. Knows no gRPC."""
