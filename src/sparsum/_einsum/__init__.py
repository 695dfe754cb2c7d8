"""einsum: parse the equation, plan on plain data, then execute on tensors."""
