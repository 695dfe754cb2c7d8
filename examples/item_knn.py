"""Recommend the items most like those that a user has seen (Deshpande and Karypis, 2004), and score the top 20."""

import argparse

import torch

import sparsum as ss

TOP, HELD_OUT = 20, 0.2


def neighbours(seen, k):
    """Each item's cosines with the k nearest, itself included. Those of all pairs are never held."""
    unit = seen / seen.norm(dim=0)
    return ss.matmul(unit.T, unit, topk=k)


def recommend(seen, similar):
    """At most TOP unseen items for each user, with their scores."""
    # Enough of the best that TOP remain without the seen ones.
    scores = ss.matmul(seen, similar, topk=TOP + int(seen.sum(1).max()))
    return scores.keep(seen == 0).keep_topk(TOP)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", help="a table with a user and an item on each row")
    parser.add_argument("--neighbours", type=int, default=50)
    options = parser.parse_args()
    torch.manual_seed(0)
    R = ss.io.load_labelled(options.path, value=False, shared=(), format="csr")[0].bool().float()
    is_held_out = torch.rand_like(R) < HELD_OUT
    seen, held_out = R.keep(~is_held_out), R.keep(is_held_out)
    hits, counts = held_out.keep(recommend(seen, neighbours(seen, options.neighbours)) > 0).sum(1), held_out.sum(1)
    print(f"item-kNN: recall@{TOP} {(hits / counts)[counts > 0].mean():.3f}")
