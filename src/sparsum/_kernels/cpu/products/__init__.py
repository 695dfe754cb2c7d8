"""Kernels that multiply."""
