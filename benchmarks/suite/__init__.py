"""What the benchmarks share: matrices, peers, checks, measures and tables."""
