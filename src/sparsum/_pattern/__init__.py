"""Immutable structure: where a tensor's entries are, and all that follows from that alone."""

from sparsum._pattern.pattern import FORMATS, Pattern, Shape, plain

__all__ = ["FORMATS", "Pattern", "Shape", "plain"]
