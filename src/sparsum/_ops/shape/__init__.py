"""The same elements in other places."""
