"""The REST routes, with their limits, their responses and their spec."""
