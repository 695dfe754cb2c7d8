"""The kernels as differentiable functions of plain tensors. The set is closed under differentiation."""
