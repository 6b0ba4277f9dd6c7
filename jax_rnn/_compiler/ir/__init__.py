"""What a step does to one row, in a form that is typed, never changes, and prints."""
