"""The Loader, which takes one rank through its epochs."""
