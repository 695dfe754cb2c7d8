"""The `sparsum` command. `launch`, `main`, `arguments` and `output` must not import torch."""
