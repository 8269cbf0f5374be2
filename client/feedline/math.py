"""The counterpart of `nvidia.dali.math`. It imports, so that ported scripts start, but has no functions yet."""


def __getattr__(name: str) -> object:
    raise AttributeError(f"feedline.math has no function '{name}': arithmetic on graph nodes is not supported")
