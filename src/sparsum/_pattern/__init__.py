"""Immutable structure: where a tensor's entries are, and all that follows from that alone."""

from sparsum._pattern.pattern import FORMATS, Compressed, Pattern, Shape, plain

__all__ = ["FORMATS", "Compressed", "Pattern", "Shape", "plain"]
