"""Making tensors, and handing them to other libraries."""
