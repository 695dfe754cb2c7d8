"""A few eigenpairs of a Hermitian matrix."""
