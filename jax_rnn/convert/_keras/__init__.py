"""Keras 2 and 3, live or from files."""
