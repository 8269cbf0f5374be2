"""The worker daemon: it lists data sets for the control plane, and serves batches to loaders over gRPC."""
