"""Sparse tensors from files, and to them."""

from sparsum.io._load import load
from sparsum.io._save import save

__all__ = ["load", "save"]
