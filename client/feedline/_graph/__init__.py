"""Builds a pipeline's graph, from `fn.*` calls or from what DALI serialized."""
