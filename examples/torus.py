"""Print a torus as an OFF mesh: `python examples/torus.py > torus.off`."""

from itertools import product
from math import cos, sin, tau

AROUND, ACROSS = 64, 32
grid = list(product(range(AROUND), range(ACROSS)))

print(f"OFF\n{len(grid)} {2 * len(grid)} 0")
for i, j in grid:
    u, v = tau * i / AROUND, tau * j / ACROSS
    print((2 + cos(v)) * cos(u), (2 + cos(v)) * sin(u), sin(v))
for i, j in grid:
    a, b, c, d = ((i + di) % AROUND * ACROSS + (j + dj) % ACROSS for di, dj in ((0, 0), (1, 0), (1, 1), (0, 1)))
    print(f"3 {a} {b} {c}\n3 {a} {c} {d}")
