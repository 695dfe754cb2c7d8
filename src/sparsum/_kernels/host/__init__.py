"""Kernels that have no twin on other devices, such as factorisations. They take and give arrays on the CPU.

Their modules import Numba, so import them where they are first needed.
"""
