"""From a traced step to a program of the IR."""
