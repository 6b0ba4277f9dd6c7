"""Checks of arguments, whose errors name the cause."""
