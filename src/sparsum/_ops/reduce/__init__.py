"""Functions that combine the elements along dimensions."""
