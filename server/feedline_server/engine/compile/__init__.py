"""From a pipeline's document to a program: checks, rewrites, and the data set's listing."""
