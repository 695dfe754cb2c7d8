"""The subscripts that reading and assignment are both tried with."""

import numpy as np
import torch

t = torch.tensor
S = np.s_
ROWS = t([3, 0, 3, -1])
# Each subscript of a 5 x 6 matrix, and whether its result is sparse.
MATRIX_KEYS = [
    *((key, True) for key in [2, -1, np.int64(1), t(2), S[:, 4], S[1:4], S[:, 2:5], S[1:, :-2], S[::2, 1::3], S[3:1]]),
    *((key, True) for key in [S[:], ..., (), None, S[..., None], S[None, 1], S[1, :, None], S[2, 1:4], S[:99, -99:2]]),
    *((key, True) for key in [True, False, t(True), S[1, True], S[:, True], S[True, ROWS], S[:, 2:3:2], S[:, 6:]]),
    *((key, True) for key in [ROWS, ROWS.int(), ROWS.numpy(), [1, 1], [], range(3), ROWS.view(2, 2), S[None, ROWS]]),
    *((key, True) for key in [S[:, ROWS], S[ROWS, 1:4], S[1:4, ROWS], S[ROWS, ::2], S[..., [5]], S[:, ROWS[:, None]]]),
    *((key, True) for key in [t([1, 0, 1, 1, 0]).bool(), S[:, [True, False] * 3], np.zeros(5, bool)]),
    *((key, False) for key in [S[1, 2], S[-1, -1], S[1, 2, None], S[ROWS, 2], S[1, ROWS], S[ROWS, ROWS], S[[], []]]),
    *((key, False) for key in [S[ROWS[:, None], ROWS], S[ROWS, None, [2]], torch.arange(30).view(5, 6) % 4 == 0]),
]
HIGHER_KEYS = [
    *[1, S[:, 1], S[..., 1], S[1, ..., 2], S[1:, ::2, None, 1], S[1, :, [0, 2]], S[[0, 3], :, [1, 1]], S[0, 1, 2, 3]],
    *[S[:, ROWS, ROWS], S[:, ROWS, 1, ROWS], S[:, ROWS, :, ROWS[:, None]], S[:, ROWS, None, ROWS], S[:, True, :, [1]]],
    *[S[ROWS[:, None], ROWS, ROWS.expand(4, 4)], S[:, torch.eye(4).bool()], S[:, torch.eye(4).bool(), ROWS]],
    S[ROWS[:, None, None], ROWS, ROWS[:, None]],
]
