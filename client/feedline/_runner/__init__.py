"""The Runner, which has workers apply a pipeline to the caller's own samples."""
