"""Gets batches from workers in order, as workers come, stall and go."""
