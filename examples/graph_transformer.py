"""Classify a citation graph's nodes with a transformer whose attention follows the edges (Shi et al., 2021)."""

import torch
import torch.nn.functional as F
from gcn import glorot, main
from torch import nn


class Block(nn.Module):
    def __init__(self, heads, width):
        super().__init__()
        self.heads, self.project = heads, nn.Linear(heads * width, 3 * heads * width)

    def forward(self, H, mask):
        query, key, value = self.project(H).view(len(H), 3, self.heads, -1).permute(1, 2, 0, 3)
        # One sparse mask serves every head. No nodes x nodes array is formed.
        mixed = F.scaled_dot_product_attention(query, key, value, mask, dropout_p=0.5 if self.training else 0)
        return mixed.transpose(0, 1).flatten(1)


class GraphTransformer(nn.Module):
    def __init__(self, A, features, classes, heads=4, width=16, layers=2):
        super().__init__()
        self.mask, self.dropout = A != 0, nn.Dropout(0.6)
        self.embedding, self.classify = glorot(features, heads * width), nn.Linear(heads * width, classes)
        self.blocks = nn.ModuleList(Block(heads, width) for _ in range(layers))

    def forward(self, X):
        H = self.dropout(X) @ self.embedding
        for block in self.blocks:
            H = F.elu(block(self.dropout(H), self.mask))
        return self.classify(H)

    def optimizer(self):
        return torch.optim.Adam(self.parameters(), lr=0.005, weight_decay=5e-4)


if __name__ == "__main__":
    main(GraphTransformer, __doc__, epochs=100)
