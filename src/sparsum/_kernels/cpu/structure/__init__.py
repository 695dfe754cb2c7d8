"""Kernels that find, move and add up entries."""
