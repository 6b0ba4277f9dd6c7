"""Times and memory on the CPU. The `make bench*` targets run them."""
