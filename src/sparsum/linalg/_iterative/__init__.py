"""Krylov solvers, one a file, and the loop that runs and checks them all."""
