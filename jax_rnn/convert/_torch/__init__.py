"""PyTorch, both ways."""
