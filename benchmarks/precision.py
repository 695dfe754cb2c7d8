"""sparsum in bfloat16 against itself in float32. The ratio is float32's time over bfloat16's."""

import functools

import torch
from suite import matrices, measure, report

import sparsum as ss

COLUMNS = 64
# bfloat16 keeps eight bits, of the operands and of the result.
TOLERANCE = 0.02


def training_step(A, X, Y):
    A, X = A.detach().requires_grad_(), X.detach().requires_grad_()
    return torch.autograd.grad(A @ X, (A, X), Y)[1]


OPERATIONS = {
    "`A @ x`": lambda A, x, X, Y: A @ x,
    f"`A @ X`, {COLUMNS} columns": lambda A, x, X, Y: A @ X,
    "The same with both gradients": lambda A, x, X, Y: training_step(A, X, Y),
    f"`ij,ik,jk->ij`, {COLUMNS} columns": lambda A, x, X, Y: ss.einsum("ij,ik,jk->ij", A, Y, X),
    "Row sums": lambda A, x, X, Y: A.sum(1),
}


def against_float32(sources):
    ratios = {}
    for name, make in sources.items():
        A = ss.asarray(matrices.tidy(make()))
        single = A, torch.rand(A.shape[1]), torch.rand(A.shape[1], COLUMNS), torch.rand(len(A), COLUMNS)
        half = [x.bfloat16() for x in single]
        for title, operation in OPERATIONS.items():
            calls = (functools.partial(operation, *operands) for operands in (half, single))
            ours, theirs = measure.compared(title, *calls, tolerance=TOLERANCE)
            ratios.setdefault(title, {})[name] = theirs / ours
    return report.summary(ratios)


if __name__ == "__main__":
    print(against_float32(matrices.sources(report.start(report.parser(__doc__, takes_folder=True)).folder)))
