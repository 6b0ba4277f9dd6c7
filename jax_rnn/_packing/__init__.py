"""Weights that are laid out ahead of their calls, and products in lower precision."""
