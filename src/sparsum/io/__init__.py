"""Sparse tensors from files."""

from sparsum.io._load import load

__all__ = ["load"]
