"""The heat-method example on spheres, where the distances are known."""

import re
import runpy
import sys

import pytest
import torch
from places import ROOT

import sparsum as ss

pytestmark = pytest.mark.host
EXAMPLE = str(ROOT / "examples" / "geodesics.py")


def test_the_error_falls_as_the_mesh_gets_finer(monkeypatch, capsys):
    for n in (250, 2000):
        monkeypatch.setattr(sys, "argv", [EXAMPLE, f"--vertices={n}"])
        runpy.run_path(EXAMPLE, run_name="__main__")
    coarse, fine = map(float, re.findall(r"largest error ([.\d]+)", capsys.readouterr().out))
    assert fine < min(0.02 * torch.pi, 0.6 * coarse)


def test_the_distances_are_differentiable_in_the_vertices():
    def distances(points):
        return example["geodesics"](ss.mesh.Mesh(points, mesh.faces), torch.tensor([3]))

    example = runpy.run_path(EXAMPLE)
    mesh = example["sphere"](20)
    assert torch.autograd.gradcheck(distances, mesh.vertices.requires_grad_(), fast_mode=True)
