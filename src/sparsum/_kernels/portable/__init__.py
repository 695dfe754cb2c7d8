"""Kernels in plain torch: any device and dtype, and the reference for the other back ends."""
