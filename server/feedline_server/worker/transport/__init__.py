"""The worker's end of each transport, and the slots that carry batches."""
