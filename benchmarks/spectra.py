"""svds against SciPy's, and the gradient of a spin chain's ground state, in float64."""

import numpy as np
import scipy.sparse as sp
import scipy.sparse.linalg as spla
import torch
from suite import matrices, measure, report

import sparsum as ss
from sparsum._cli.timing import best_seconds

K = 6
ENTRIES = 1_000_000
RANDOM = [(20_000, 5_000), (100_000, 20_000), (100_000, 100_000)]
SPINS = 12


def generated():
    for rows, columns in RANDOM:
        yield (
            f"Random, {rows:,} x {columns:,}",
            sp.random_array((rows, columns), density=ENTRIES / rows / columns, rng=0),
        )


def loaded(folder):
    for name, make in matrices.sources(folder).items():
        yield report.plain(name), matrices.tidy(make(), np.float64)


def residual(S, triplets):
    U, s, Vh = map(np.asarray, triplets)
    return max(np.linalg.norm(x, axis=0).max() for x in (S @ Vh.T - U * s, S.T @ U - Vh.T * s)) / s.max()


def singular_values(named):
    rows = []
    for name, matrix in named:
        S, k = matrix.tocsr(), min(K, min(matrix.shape) - 1)
        A = ss.asarray(S)
        sides = lambda A=A, k=k: ss.linalg.svds(A, k), lambda S=S, k=k: spla.svds(S, k, rng=0)
        residuals = [residual(S, side()) for side in sides]
        ours, theirs = best_seconds(*measure.after_a_pause(*sides), turns=2)
        rows.append([name, 1e3 * ours, theirs / ours, *(f"{x:.0e}" for x in residuals)])
    return report.table(["`svds`", "ms", "Ratio", "Residual", "SciPy's residual"], rows)


def ising_chain():
    """The couplings of a ring of spins, and the flips that a transverse field makes."""
    states, bits = torch.arange(2**SPINS), 2 ** torch.arange(SPINS)
    spins = (states[:, None] & bits).sign().double() * 2 - 1
    flipped = (states[:, None] ^ bits).flatten()
    flips = ss.coo_tensor((states.repeat_interleave(SPINS), flipped), torch.ones(len(flipped), dtype=torch.float64))
    return ss.diags((spins * spins.roll(1, 1)).sum(1)), flips.tocsr(), spins.mean(1).square()


def ground_state():
    (couplings, flips, order), field = ising_chain(), torch.tensor(1.1, dtype=torch.float64, requires_grad=True)

    def forward():
        return order @ ss.linalg.eigsh(-couplings - field * flips, 1, which="SA")[1][:, 0].square()

    loss = forward()
    seconds = best_seconds(forward, lambda: torch.autograd.grad(loss, field, retain_graph=True))
    return report.table(
        ["Ground state", "Forward, ms", "Backward, ms"], [[f"{SPINS} spins", *(1e3 * x for x in seconds)]]
    )


def tables(folder):
    return singular_values(loaded(folder) if folder else generated()), ground_state()


if __name__ == "__main__":
    print(*tables(report.start(report.parser(__doc__, takes_folder=True)).folder), sep="\n")
