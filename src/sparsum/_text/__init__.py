"""Lines and numbers, for the readers of matrices and meshes."""
