"""The functions that users call. Each checks its arguments, then hands them on."""
