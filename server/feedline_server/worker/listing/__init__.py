"""Lists data sets for the control plane, each in a process that the worker can spare."""
