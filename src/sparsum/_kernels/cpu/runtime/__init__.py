"""What every kernel stands on: compiling, caching, launching, and vector instructions."""
