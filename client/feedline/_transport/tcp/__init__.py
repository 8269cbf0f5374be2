"""The tcp transport: a batch's bytes cross plain sockets, straight into its final memory and without the GIL."""
