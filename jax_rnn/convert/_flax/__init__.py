"""Flax's Linen and NNX, both ways."""
