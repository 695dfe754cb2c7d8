"""A two-layer GCN, its nodes split over the ranks: `mpiexec -n 2 python examples/gcn_distributed.py citations.npz`.

It runs unchanged under `torchrun --nproc-per-node 2`, and in one process. The layers and the optimiser are stock.
"""

import argparse

import numpy as np
import torch
import torch.nn.functional as F

import sparsum as ss
import sparsum.distributed as sd

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("path", help="the file that gcn.py takes")
parser.add_argument("--epochs", type=int, default=200)
parser.add_argument("--dropout", type=float, default=0.5, help="with 0, any number of ranks gives the same losses")
options = parser.parse_args()

data = {name: torch.from_numpy(array) for name, array in np.load(options.path).items()}
n, edges = len(data["labels"]), data["edge_index"]
graph = ss.coo_tensor(edges, torch.ones(edges.shape[1]), (n, n)).tocsr() + ss.eye(n)
words = ss.csr_tensor(data["feat_indptr"], data["feat_indices"], data["feat_data"], data["feat_shape"].tolist())

A, X = sd.sparse_csr_matrix(graph, split=0), sd.sparse_csr_matrix(words, split=0)
labels = sd.array(data["labels"], split=0)
train, test = (sd.array(torch.isin(torch.arange(n), data[part]), split=0) for part in ("idx_train", "idx_test"))
scale = A.sum(1).rsqrt()
A, X = scale[:, None] * A * scale, X / X.sum(1, keepdim=True)


class GCN(torch.nn.Module):
    def __init__(self, features, hidden, classes):
        super().__init__()
        self.first, self.second = torch.nn.Linear(features, hidden), torch.nn.Linear(hidden, classes)
        self.dropout = torch.nn.Dropout(options.dropout)

    def forward(self, A, X):
        hidden = F.relu(A @ self.first(self.dropout(X)))
        return A @ self.second(self.dropout(hidden))


torch.manual_seed(0)  # Every rank must start from the same weights.
model = GCN(X.shape[1], 16, int(data["labels"].max()) + 1)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=5e-4)
for epoch in range(1, options.epochs + 1):
    optimizer.zero_grad()
    loss = F.cross_entropy(model(A, X)[train], labels[train])
    loss.backward()
    optimizer.step()
    if sd.MPI_WORLD.rank == 0 and epoch % max(options.epochs // 10, 1) == 0:
        print(f"epoch {epoch}: loss {loss.item():.6f}")

accuracy = (model.eval()(A, X).argmax(1) == labels)[test].float().mean()
if sd.MPI_WORLD.rank == 0:
    print(f"test accuracy {accuracy:.1%}")
