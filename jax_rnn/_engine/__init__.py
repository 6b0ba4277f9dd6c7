"""Runs cells over time and in stacks."""
