"""The worker's gRPC methods: streams for loaders, and calls for runners."""
