"""`if`, `and`, `or` and `not` on a per-sample value. Both branches are defined, and each gets its own samples."""
