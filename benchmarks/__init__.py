"""Run each from the repository's root, as `python -m benchmarks.cpu.compiler`.

The modules here are what `cpu/` and `gpu/` both use.
"""
