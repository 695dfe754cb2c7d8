"""Sparse tensors from files, and to them."""

from sparsum.io._labelled import load_labelled
from sparsum.io._load import load
from sparsum.io._save import save

__all__ = ["load", "load_labelled", "save"]
