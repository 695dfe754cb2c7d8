"""All that follows from a mesh's faces alone. Meshes with equal faces share one copy."""

import hashlib
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sparsum._pattern import Pattern
from sparsum._pattern.arrange import Source, coalesce
from sparsum._pattern.pattern import Built, outside_transforms
from sparsum._text.numbers import Array


class Fans(NamedTuple):
    """The faces, cut into triangles around their first corners."""

    triangles: Tensor  # 3 x T vertex numbers
    face: Tensor  # of each triangle
    number: Tensor  # of each triangle, counting those that are left out because they repeat a vertex
    n_numbers: int
    sizes: Tensor  # of each face
    corners: Tensor
    owner: Tensor  # the face of each corner
    has_polygons: bool


class Stencil(NamedTuple):
    """How weights on the sides of the triangles become the entries of a Laplacian."""

    pattern: Pattern
    edge: Tensor  # opposite each element of `Fans.triangles`
    ends: Tensor  # 2 x E vertex numbers
    source: Source  # for each entry, its place in: the edges, the edges again, the vertices


class Topology:
    """Face f takes the next `sizes[f]` vertex numbers from `corners`. Get one from `topology_of`."""

    def __init__(self, n_vertices: int, corners: Array, sizes: Array) -> None:
        self.n_vertices = n_vertices
        # Flat, because padding to the largest polygon could cost faces x corners.
        self.corners, self.sizes = torch.from_numpy(corners), torch.from_numpy(sizes)
        self._cache: dict[Hashable, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return topology_of, (self.n_vertices, self.corners.numpy(), self.sizes.numpy())

    def cached(self, build: Callable[..., Built], device: torch.device, *options: Hashable) -> Built:
        if (key := (build, device, options)) not in self._cache:
            self._cache[key] = outside_transforms(lambda: build(self, device, *options))
        return self._cache[key]  # type: ignore[no-any-return]


_in_use: weakref.WeakValueDictionary[Hashable, Topology] = weakref.WeakValueDictionary()


def topology_of(n_vertices: int, corners: Array, sizes: Array) -> Topology:
    """Adopt checked, contiguous int64 arrays, or find a living mesh's topology that equals them."""
    key = n_vertices, hashlib.sha256(corners.data).digest(), hashlib.sha256(sizes.data).digest()
    return _in_use.setdefault(key, outside_transforms(lambda: Topology(n_vertices, corners, sizes)))


def fans(topology: Topology, device: torch.device) -> Fans:
    corners, sizes = topology.corners.to(device), topology.sizes.to(device)
    owner = torch.repeat_interleave(sizes)
    first = (sizes.cumsum(0) - sizes)[owner]
    last = (torch.arange(len(corners), device=device) - first >= 2).nonzero()[:, 0]
    triangles = corners[torch.stack([first[last], last - 1, last])]
    proper = (triangles != triangles.roll(1, 0)).all(0).nonzero()[:, 0]
    triangles, has_polygons = triangles[:, proper].contiguous(), bool((sizes > 3).any())
    return Fans(triangles, owner[last[proper]], proper, len(last), sizes, corners, owner, has_polygons)


def stencil(topology: Topology, device: torch.device) -> Stencil:
    n, triangles = topology.n_vertices, topology.cached(fans, device).triangles
    tails, heads = triangles.roll(1, 0).flatten(), triangles.roll(-1, 0).flatten()
    keys, edge = torch.unique(tails.minimum(heads) * n + tails.maximum(heads), return_inverse=True)
    ends = torch.stack([keys // n, keys % n])
    coords = torch.cat([ends, ends.flip(0), torch.arange(n, device=device).expand(2, n)], 1)
    pattern, source, _ = coalesce(coords, (n, n), "csr")
    return Stencil(pattern, edge, ends, source)


def diagonal(topology: Topology, device: torch.device) -> Pattern:
    n = topology.n_vertices
    return Pattern.from_sorted(torch.arange(n, device=device).repeat(2, 1), (n, n), "csr")


def gradient_stencil(topology: Topology, device: torch.device, dims: int) -> tuple[Pattern, Source]:
    """The gradient's pattern, and each entry's place in an array of axis x corner x triangle."""
    fan = topology.cached(fans, device)
    rows = dims * fan.number + torch.arange(dims, device=device)[:, None, None]
    coords = torch.stack(torch.broadcast_tensors(rows, fan.triangles)).flatten(1)
    pattern, source, _ = coalesce(coords, (dims * fan.n_numbers, topology.n_vertices), "csr")
    return pattern, source


def sides(topology: Topology, device: torch.device) -> tuple[Tensor, Tensor]:
    """The vertex at each corner, and at the next corner of its face."""
    corners, sizes = topology.corners.to(device), topology.sizes.to(device)
    ends, following = sizes.cumsum(0), corners.roll(-1)
    following[ends - 1] = corners[ends - sizes]
    return corners, following


def boundary(topology: Topology, device: torch.device) -> Tensor:
    n, fan = topology.n_vertices, topology.cached(fans, device)
    tails, heads = sides(topology, device)
    # A face that has collapsed onto a side of the boundary must not hide it.
    counted = (tails != heads) & torch.isin(fan.owner, fan.face)
    keys, n_faces = torch.unique((tails.minimum(heads) * n + tails.maximum(heads))[counted], return_counts=True)
    lone = keys[n_faces == 1]
    return torch.unique(torch.cat([lone // n, lone % n]))  # type: ignore[no-any-return]


def used_vertices(topology: Topology, device: torch.device) -> tuple[Tensor, Topology]:
    """The vertices that some face names, and the same faces over those alone."""
    used, corners = np.unique(topology.corners.numpy(), return_inverse=True)
    return torch.from_numpy(used).to(device), topology_of(len(used), corners, topology.sizes.numpy())
