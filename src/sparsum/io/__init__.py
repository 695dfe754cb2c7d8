"""Sparse tensors from files, and to them."""

from sparsum.io._load import load, load_labelled
from sparsum.io._save import save

__all__ = ["load", "load_labelled", "save"]
