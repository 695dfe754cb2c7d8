"""Classify a citation graph's nodes with a two-layer GCN (Kipf and Welling, 2017)."""

import argparse
import statistics

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import sparsum as ss


def load(path):
    """The adjacency matrix with self-loops, features whose rows sum to 1, the labels, and the three sets of nodes."""
    with np.load(path) as file:
        data = {name: torch.from_numpy(array) for name, array in file.items()}
    X = ss.csr_tensor(data["feat_indptr"], data["feat_indices"], data["feat_data"].float(), data["feat_shape"].tolist())
    edges, nodes = data["edge_index"], len(X)
    A = ss.coo_tensor(edges.flip(0), torch.ones(edges.shape[1]), (nodes, nodes)).tocsr() + ss.eye(nodes)
    split = [data[f"idx_{name}"].long() for name in ("train", "val", "test")]
    return A.clamp(max=1), X / X.sum(1, keepdim=True), data["labels"].long(), split


def glorot(*shape):
    return nn.Parameter(nn.init.xavier_uniform_(torch.empty(shape)))


class GCN(nn.Module):
    def __init__(self, A, features, classes, hidden=16):
        super().__init__()
        scale = A.sum(1).rsqrt()
        self.A = scale[:, None] * A * scale
        self.first, self.second = glorot(features, hidden), glorot(hidden, classes)

    def forward(self, X):
        H = (self.A @ (F.dropout(X, 0.5, self.training) @ self.first)).relu()
        return self.A @ (F.dropout(H, 0.5, self.training) @ self.second)

    def optimizer(self):
        return torch.optim.Adam([{"params": self.first, "weight_decay": 5e-4}, {"params": self.second}], lr=0.01)


def train(model, X, labels, split, epochs):
    """The test accuracy at the epoch with the lowest validation loss."""
    (training, validation, test), optimizer, history = split, model.optimizer(), []
    for _ in range(epochs):
        optimizer.zero_grad()
        F.cross_entropy(model.train()(X)[training], labels[training]).backward()
        optimizer.step()
        with torch.no_grad():
            scores = model.eval()(X)
        loss = F.cross_entropy(scores[validation], labels[validation]).item()
        history.append((loss, (scores[test].argmax(1) == labels[test]).float().mean().item()))
    return min(history, key=lambda epoch: epoch[0])[1]


def main(Model, description, epochs):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("path", help="an .npz file with the arrays that docs/examples.md lists")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--epochs", type=int, default=epochs)
    options = parser.parse_args()
    A, X, labels, split = load(options.path)
    accuracies = []
    for seed in range(options.seeds):
        torch.manual_seed(seed)
        model = Model(A, X.shape[1], int(labels.max()) + 1)
        accuracies.append(100 * train(model, X, labels, split, options.epochs))
        print(f"seed {seed}: {accuracies[-1]:.1f}%", flush=True)
    print(f"mean test accuracy: {statistics.mean(accuracies):.2f}%, deviation {statistics.pstdev(accuracies):.2f}")


if __name__ == "__main__":
    main(GCN, __doc__, epochs=200)
