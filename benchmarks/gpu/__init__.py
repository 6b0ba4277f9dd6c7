"""Checks and times on a GPU. `make gpu-check` runs them."""
