"""Recommend items with LightGCN (He et al., 2020) and the BPR loss, and score the top 20 of those not yet seen."""

import argparse

import torch
import torch.nn.functional as F

import sparsum as ss

TOP, WIDTH, LAYERS, BATCH = 20, 64, 3, 8192
HELD_OUT, RATE, DECAY = 0.2, 0.01, 1e-4
USERS_AT_ONCE = 1024  # Their scores are dense


def propagate(graph, embeddings):
    layers = [embeddings]
    for _ in range(LAYERS):
        layers.append(graph @ layers[-1])
    return sum(layers) / len(layers)


def fit(seen, epochs):
    """The users' embeddings and the items'."""
    users, items = seen.shape
    graph = ss.block_array([[None, seen], [seen.T, None]], format="csr")
    scale = graph.sum(1).rsqrt()  # Infinite for a node with no edges, where there is nothing to scale.
    graph = scale[:, None] * graph * scale
    embeddings = torch.nn.Parameter(0.1 * torch.randn(users + items, WIDTH))
    optimizer = torch.optim.Adam([embeddings], lr=RATE)
    for _ in range(epochs):
        for user, liked in seen.indices()[:, torch.randperm(seen.nnz)].split(BATCH, 1):
            other = torch.randint_like(liked, items)
            nodes = torch.stack([user, users + liked, users + other])
            u, i, j = F.embedding(nodes, propagate(graph, embeddings))
            ranking = F.softplus((u * (j - i)).sum(1)) * (1 - seen[user, other])
            penalty = F.embedding(nodes, embeddings).square().sum((0, 2)) / 2
            optimizer.zero_grad()
            (ranking + DECAY * penalty).mean().backward()
            optimizer.step()
    return propagate(graph, embeddings.detach()).split([users, items])


def evaluate(user_vectors, item_vectors, seen, held_out):
    """Recall and NDCG of the top items, as means over the users with something held out."""
    counts, top = held_out.sum(1), min(TOP, len(item_vectors))
    gains, recall, ndcg = 1 / torch.arange(2, top + 2).log2(), [], []
    for users in counts.nonzero()[:, 0].split(USERS_AT_ONCE):
        scores = (user_vectors[users] @ item_vectors.T).masked_fill(seen[users] > 0, -torch.inf)
        hits = held_out[users[:, None], scores.topk(top).indices]
        recall.append(hits.sum(1) / counts[users])
        ndcg.append(hits @ gains / gains.cumsum(0)[counts[users].long().clamp(max=top) - 1])
    return torch.cat(recall).mean().item(), torch.cat(ndcg).mean().item()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", help="a table with a user and an item on each row")
    parser.add_argument("--epochs", type=int, default=30)
    options = parser.parse_args()
    torch.manual_seed(0)
    R = ss.io.load_labelled(options.path, value=False, shared=(), format="csr")[0].bool().float()
    held_out = (R * (torch.rand_like(R) < HELD_OUT)).eliminate_zeros()
    seen = (R - held_out).eliminate_zeros()
    print(f"{R.shape[0]:,} users, {R.shape[1]:,} items, {seen.nnz:,} pairs to train on, {held_out.nnz:,} held out")
    models = {"popularity": (torch.ones(len(R), 1), seen.sum(0)[:, None]), "LightGCN": fit(seen, options.epochs)}
    for name, vectors in models.items():
        recall, ndcg = evaluate(*vectors, seen, held_out)
        print(f"{name}: recall@{TOP} {recall:.3f}, NDCG@{TOP} {ndcg:.3f}")
