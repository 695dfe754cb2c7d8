"""Random chains of operations, against dense torch in value and gradient."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import FORMATS, check, dense, sparse
from torch.nn import functional as F

N = 4


def _assigned(x, B, D):
    x = x.clone()
    x[torch.tensor([0, 2]), torch.tensor([3, 2])] = D[0, :2]
    return x


# Each maps a square matrix to another, given a second sparse one and a dense one. These keep a fill of 0.
KEEPING_ZERO = {
    "sum": lambda x, B, D: x + B,
    "product": lambda x, B, D: x * B.T,
    "row scaling": lambda x, B, D: x * D[:, :1],
    "sparse row": lambda x, B, D: x - B[1],
    "sin": lambda x, B, D: x.sin(),
    "in place": lambda x, B, D: x.clone().mul_(D).tanh_(),
    "transpose": lambda x, B, D: x.T,
    "matmul": lambda x, B, D: x @ B,
    "dense matmul": lambda x, B, D: B * (D @ x),
    "einsum": lambda x, B, D: torch.einsum("ij,jk,ik->ki", x, B, x),
    "triangle": lambda x, B, D: x.tril(1),
    "rows": lambda x, B, D: x[torch.tensor([3, 0, 0, 1])],
    "slices": lambda x, B, D: torch.cat([x[:, 1:], B[:, :1]], 1),
    "reshape": lambda x, B, D: x.reshape(2, 2, N).permute(2, 0, 1).flatten(1),
    "roll": lambda x, B, D: x.roll(1, 0).flip(1),
    "batch": lambda x, B, D: torch.stack([x, B]).mean(0),
    "pad": lambda x, B, D: F.pad(x, (1, -1)),
    "mask": lambda x, B, D: x.masked_fill(D > 0, 0),
    "assignment": _assigned,
}
WITH_ANY_FILL = {
    "shift": lambda x, B, D: x + 0.5,
    "sigmoid": lambda x, B, D: x.sigmoid(),
    "maximum": lambda x, B, D: torch.maximum(x, B + 0.25),
    "where": lambda x, B, D: torch.where(B > 0, x, 0.5 - x),
    "variance": lambda x, B, D: torch.stack([x, x.T, x.flip(0)], 2).var(2),
    "largest": lambda x, B, D: B * x.amax(1, keepdim=True),
    "logsumexp": lambda x, B, D: B * x.logsumexp(0),
    **{name: KEEPING_ZERO[name] for name in ("sum", "product", "sin", "transpose", "rows", "reshape", "assignment")},
}


@settings(max_examples=300)
@given(
    st.lists(st.sampled_from(list(KEEPING_ZERO)), max_size=4),
    st.lists(st.sampled_from(list(WITH_ANY_FILL)), max_size=4),
    st.tuples(st.sampled_from(FORMATS), st.sampled_from(FORMATS)),
    st.sampled_from([0, 0.2, 0.5, 1]),
    st.integers(0, 1000),
)
def test_chains(first, then, formats, density, seed):
    def chain(x, B, D):
        for step in [*map(KEEPING_ZERO.get, first), *map(WITH_ANY_FILL.get, then)]:
            x = step(x, B, D)
        return x

    torch.manual_seed(seed)
    check(
        chain,
        sparse(N, N, format=formats[0], density=density),
        sparse(N, N, format=formats[1]),
        dense(N, N),
        is_sparse=True,
    )
