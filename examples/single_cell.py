"""From a matrix of counts to principal components: filter, normalise, log1p, the most variable genes, PCA."""

import argparse

import torch

import sparsum as ss

MIN_CELLS, COUNTS_PER_CELL = 3, 10_000
# Randomised PCA is accurate only for components well inside its subspace.
EXTRA_COMPONENTS, POWER_ITERATIONS = 20, 7


def analyse(X, min_genes, genes, components):
    """X is cells by genes, sparse or dense. Returns the kept genes, the cells' scores, and their variances."""
    X = X[(X > 0).sum(1) >= min_genes]
    expressed = ((X > 0).sum(0) >= MIN_CELLS).nonzero()[:, 0]
    X = X[:, expressed]
    X = (X / X.sum(1, keepdim=True) * COUNTS_PER_CELL).log1p()
    variable = X.var(0).topk(min(genes, len(expressed))).indices.sort().values
    X = X[:, variable]
    torch.manual_seed(0)
    U, S, _ = torch.pca_lowrank(X, q=min(components + EXTRA_COMPONENTS, *X.shape), niter=POWER_ITERATIONS)
    return expressed[variable], (U * S)[:, :components], S[:components] ** 2 / (len(X) - 1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", help="counts, genes by cells, as in 10x Genomics' matrix.mtx.gz")
    parser.add_argument("--min-genes", type=int, default=200, help="drop cells that express fewer")
    parser.add_argument("--genes", type=int, default=2000, help="how many of the most variable to keep")
    parser.add_argument("--components", type=int, default=30)
    parser.add_argument("--check", action="store_true", help="run it on the dense matrix too, and compare")
    options = parser.parse_args()
    settings = options.min_genes, options.genes, options.components

    counts = ss.io.load(options.path, dtype=torch.float64).T.tocsr()
    genes, scores, variances = analyse(counts, *settings)
    print(f"counts: {counts.nbytes / 1e6:.1f} MB, where dense would be {counts.numel() * counts.itemsize / 1e6:.1f} MB")
    print(f"kept {len(scores):,} of {len(counts):,} cells and {len(genes):,} of {counts.shape[1]:,} genes")
    print("variance of the first components:", *(f"{variance:.2f}" for variance in variances[:5]))
    if options.check:
        dense_genes, dense_scores, _ = analyse(counts.to_dense(), *settings)
        signs = (scores * dense_scores).sum(0).sign()  # A component's sign is arbitrary.
        print("same genes as dense:", torch.equal(genes, dense_genes))
        print(f"relative difference from dense: {torch.dist(scores * signs, dense_scores) / dense_scores.norm():.1e}")
