"""What Python, autograd, optimisers, DataLoader and PyTorch Geometric call on a tensor's behalf."""
