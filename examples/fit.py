"""Recover a matrix's values from a product, by gradient descent on its pattern: `python examples/fit.py FILE`."""

import math
import sys

import torch

import sparsum as ss

COLUMNS, STEPS = 64, 30
MOST_ROWS = 1 << 22  # X and A @ X then take up to 1 GiB each in float32


def fit(A):
    print("Fitting values on A's pattern to the target A @ X, by gradient descent from zero")
    # Scaled to at most 1, so that the loss fits in single precision.
    truth = A.values().to(torch.promote_types(A.dtype, torch.float64))
    truth = torch.where(truth.isfinite(), truth, 1)
    truth = (truth / (truth.abs().max() or 1)).to(torch.complex64 if A.is_complex() else torch.float32)
    X = torch.randn(A.shape[1], COLUMNS, dtype=truth.dtype, generator=torch.Generator().manual_seed(0))
    target = A.with_values(truth) @ X

    # The loss curves more in longer rows, by the top eigenvalue of a random Gram matrix. Step to match.
    lengths = A.crow_indices().diff()
    rate = (0.5 / (lengths.sqrt() + math.sqrt(COLUMNS)) ** 2).repeat_interleave(lengths)
    values = torch.zeros_like(truth, requires_grad=True)
    for step in range(STEPS + 1):
        loss = (A.with_values(values) @ X - target).abs().square().sum()
        if step % (STEPS // 5) == 0:
            print(f"  step {step:>3}   loss {loss.item():.3e}", flush=True)
        (gradient,) = torch.autograd.grad(loss, values)
        with torch.no_grad():
            values -= rate * gradient
    print(f"  The gradient has {gradient.numel():,} entries, one for each of A's.")


if len(sys.argv) != 2:
    sys.exit(__doc__)
A = ss.io.load(sys.argv[1])
if A.ndim == 1:
    A = A.unsqueeze(0)
if A.ndim == 2 and A.nnz and max(A.shape) <= MOST_ROWS:
    fit(A.tocsr())
else:
    print(f"The fit is skipped: it needs a matrix with entries, and at most {MOST_ROWS:,} rows and columns.")
