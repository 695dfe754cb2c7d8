"""Write a generated input for each example: `python examples/make_data.py FOLDER`.

Each has three planted classes, so there is something to find. None is a measurement of anything real.
"""

import argparse
from pathlib import Path

import numpy as np
import torch

import sparsum as ss

CLASSES = 3


def blocks(rows, columns, inside, outside):
    """A random mask that is denser where the row and the column are of one class."""
    same = torch.arange(rows)[:, None] % CLASSES == torch.arange(columns) % CLASSES
    return torch.rand(rows, columns) < torch.where(same, inside, outside)


def citations(path, papers=1200, words=600):
    """Papers cite about two others, mostly of their own class, and use about eight words."""
    links = blocks(papers, papers, 12 / papers, 0.6 / papers).triu(1)
    X = ss.asarray(blocks(papers, words, 18 / words, 3 / words), dtype=torch.float32)
    arrays = {"edge_index": (links | links.T).nonzero().T, "labels": torch.arange(papers) % CLASSES}
    arrays |= {"feat_indptr": X.crow_indices(), "feat_indices": X.col_indices(), "feat_data": X.values()}
    split = torch.arange(papers).tensor_split([papers // 4, papers // 2])
    arrays |= dict(zip(["idx_train", "idx_val", "idx_test"], split, strict=True))
    np.savez(path, feat_shape=X.shape, **{name: array.numpy() for name, array in arrays.items()})


def likes(path, users=900, items=150):
    pairs = blocks(users, items, 0.5, 0.01).nonzero().tolist()
    path.write_text("user,item\n" + "".join(f"u{user},i{item}\n" for user, item in pairs))


def counts(path, genes=3000, cells=600):
    ss.io.save(path, ss.asarray(blocks(genes, cells, 0.2, 0.03) * torch.randint(1, 9, (genes, cells))))


def low_rank(path, shape=(60, 30, 45)):
    factors = [torch.rand(size, CLASSES) * blocks(size, CLASSES, 0.8, 0.1) for size in shape]
    ss.io.save(path, ss.asarray(torch.einsum("ir,jr,kr->ijk", *factors)))


def links(path, pages=3000):
    ss.io.save(path, ss.asarray(blocks(pages, pages, 20 / pages, 2 / pages)))


FILES = {
    "citations.npz": citations,
    "likes.csv": likes,
    "counts.mtx": counts,
    "low_rank.tns": low_rank,
    "links.mtx": links,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    for name, write in FILES.items():
        write(folder / name)
        print(folder / name)
