"""What the converters of every framework share."""
