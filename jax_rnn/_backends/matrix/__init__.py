"""The implementations of `matrix_scan`, and the layers that run a whole sequence on them."""
