"""Classify a citation graph's nodes with eight heads of graph attention (Velickovic et al., 2018), by einsum."""

import torch
import torch.nn.functional as F
from gcn import glorot, main
from torch import nn

import sparsum as ss


class Attention(nn.Module):
    def __init__(self, features, heads, width):
        super().__init__()
        self.weight = glorot(features, heads * width)
        self.query, self.key = glorot(heads, width), glorot(heads, width)
        self.bias = nn.Parameter(torch.zeros(heads * width))
        self.dropout = nn.Dropout(0.6)

    def forward(self, A, X):
        H = (self.dropout(X) @ self.weight).unflatten(1, self.query.shape)
        # Sparse, with an entry for each edge and head.
        scores = ss.einsum("ij,ihd,hd->ijh", A, H, self.query) + ss.einsum("ij,jhd,hd->ijh", A, H, self.key)
        attention = torch.sparse.softmax(F.leaky_relu(scores, 0.2), 1)
        return ss.einsum("ijh,jhd->ihd", self.dropout(attention), self.dropout(H)).flatten(1) + self.bias


class GAT(nn.Module):
    def __init__(self, A, features, classes, heads=8, width=8):
        super().__init__()
        self.A = A
        self.first, self.second = Attention(features, heads, width), Attention(heads * width, 1, classes)

    def forward(self, X):
        return self.second(self.A, F.elu(self.first(self.A, X)))

    def optimizer(self):
        return torch.optim.Adam(self.parameters(), lr=0.005, weight_decay=5e-4)


if __name__ == "__main__":
    main(GAT, __doc__, epochs=300)
