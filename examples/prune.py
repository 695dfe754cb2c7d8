"""Prune a trained nn.Linear to 90% zeros, fine-tune it, regrow some weights, then save it and load it again."""

import argparse

import torch
import torch.nn.functional as F
from gcn import load
from torch import nn

import sparsum as ss

HIDDEN, KEPT, REGROWN = 64, 0.1, 0.2


def network(first, classes):
    return nn.Sequential(first, nn.ReLU(), nn.Dropout(0.5), nn.Linear(HIDDEN, classes))


def adam(model):
    return torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=1e-4)


def train(model, optimizer, X, labels, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        F.cross_entropy(model.train()(X), labels).backward()
        optimizer.step()


def largest(scores, count):
    """A mask of the `count` largest."""
    chosen = scores.flatten().topk(count).indices
    return scores.new_zeros(scores.numel(), dtype=torch.bool).index_fill(0, chosen, True).view_as(scores)


def regrow(model, optimizer, X, labels):
    """Trade the smallest weights for the steepest of a random sample of the missing ones, which start at zero."""
    layer, W = model[0], model[0].weight.detach()
    sample = ss.random(W.shape, density=2 * KEPT).masked_fill(W.with_values(torch.ones(W.nnz)) > 0, 0).eliminate_zeros()
    candidates = torch.zeros_like(sample, requires_grad=True)
    loss = F.cross_entropy(model.eval()[1:](F.linear(X, W + candidates, layer.bias)), labels)
    (gradient,) = torch.autograd.grad(loss, candidates)
    count = min(int(REGROWN * W.nnz), candidates.nnz)
    kept = W.with_values(largest(W.values().abs(), W.nnz - count)).eliminate_zeros()
    grown = gradient.with_values(largest(gradient.values().abs(), count)).eliminate_zeros()
    layer.set_weight(W.sparse_mask(kept | grown), optimizer)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", help="the file that gcn.py takes. Only its features and labels are used")
    parser.add_argument("checkpoint", help="where to save the pruned model")
    parser.add_argument("--steps", type=int, default=100, help="of each round of training")
    options = parser.parse_args()
    torch.manual_seed(0)
    _, X, labels, (_, _, test) = load(options.path)
    rest = torch.ones(len(X), dtype=torch.bool).index_fill(0, test, False)
    data, classes = (X[rest].to_dense(), labels[rest]), int(labels.max()) + 1

    def report(stage, model):
        scores, weight = model.eval()(X[test].to_dense()), model[0].weight
        accuracy = (scores.argmax(1) == labels[test]).float().mean()
        print(f"{stage}: test accuracy {accuracy:.1%}, weight of {weight.nbytes:,} bytes")
        return scores

    model = network(nn.Linear(X.shape[1], HIDDEN), classes)
    train(model, adam(model), *data, options.steps)
    report("dense", model)

    weight = model[0].weight
    model[0] = ss.nn.SparseLinear.from_dense(model[0], largest(weight.abs(), round(KEPT * weight.numel())))
    report("pruned", model)

    optimizer = adam(model)
    train(model, optimizer, *data, options.steps)
    report("fine-tuned", model)

    regrow(model, optimizer, *data)
    train(model, optimizer, *data, options.steps)
    scores = report("regrown", model)

    torch.save(model.state_dict(), options.checkpoint)
    reloaded = network(ss.nn.SparseLinear(ss.zeros(weight.shape), torch.zeros(HIDDEN)), classes)
    reloaded.load_state_dict(torch.load(options.checkpoint, weights_only=True))
    print("same scores after reloading:", torch.equal(report("reloaded", reloaded), scores))
