"""Solves by factoring."""
