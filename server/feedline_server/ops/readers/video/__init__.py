"""The video readers. `base` has what they share, `sources` finds the files, and `operators` has DALI's three forms."""
