"""A few eigenpairs of a Hermitian matrix, and a few singular triplets of any."""
