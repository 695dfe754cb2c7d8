"""Smoothed aggregation, after Vaněk, Mandel and Brezina. Each step is a function of its own."""
