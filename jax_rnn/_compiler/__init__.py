"""Turns a traced cell into a fast loop. docs/architecture.md describes the stages."""
