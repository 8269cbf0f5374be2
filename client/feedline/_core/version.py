"""The one version number. Both pyproject.toml files read it here, before any dependency is installed."""

__version__ = "0.1.0"
