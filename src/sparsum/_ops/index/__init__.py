"""Reading and writing by subscript."""
