"""PyTorch's DataLoader, over a service. docs/guides/dataloader.md has the details."""
