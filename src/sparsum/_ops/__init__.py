"""The operations. Importing a file registers its handlers, and these are all the files that have any."""

from sparsum._ops.common import access, convert
from sparsum._ops.create import construct, export, like
from sparsum._ops.elementwise import arithmetic, entropies, losses, pointwise, where
from sparsum._ops.hooks import autograd, dataloader, datasets, foreach, operators, optimizers, parameters, pyg
from sparsum._ops.index import gather, getitem, keep, scatter, setitem
from sparsum._ops.product import addmm, attention, lowrank, matmul, sampled
from sparsum._ops.reduce import cdist, covariance, extremes, norms, quantiles, softmax, sums, topk
from sparsum._ops.shape import copies, diagonals, join, pad, reshape, split, transpose
