"""The control plane: registered pipelines, their snapshots and the live workers. No batch passes through it."""
