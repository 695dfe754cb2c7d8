"""The example on a small sphere, where each of its answers is known."""

import runpy
import sys

import matplotlib.pyplot as plt
import torch
from places import ROOT
from test_mesh_operators import sphere
from torch.testing import assert_close

EXAMPLE = str(ROOT / "examples" / "mesh_analysis.py")


def test_the_example_on_a_sphere(tmp_path, monkeypatch):
    mesh, path, picture = sphere(300), tmp_path / "sphere.obj", tmp_path / "sphere.png"
    lines = [f"v {x} {y} {z}" for x, y, z in mesh.vertices.tolist()]
    path.write_text("\n".join(lines + [f"f {a} {b} {c}" for a, b, c in (mesh.faces + 1).tolist()]))
    monkeypatch.setattr(sys, "argv", [EXAMPLE, str(path), "-o", str(picture), "--smoothing", "0.01"])
    found = runpy.run_path(EXAMPLE)
    plt.close(found["figure"])

    # The coordinates are eigenfunctions with the eigenvalue 2.
    assert_close(found["smooth"].vertices, mesh.vertices / (1 + 0.02 * found["area"]), rtol=0, atol=0.01)
    harmonic, free = found["harmonic"], found["free"]
    assert (mesh.laplacian() @ harmonic)[free].abs().max() < 1e-12
    assert harmonic[~free].tolist() == (mesh.vertices[~free, 1] > 0).tolist()
    spectrum = torch.tensor([n * (n + 1.0) for n in range(4) for _ in range(2 * n + 1)], dtype=torch.float64)
    assert_close(found["spectrum"], spectrum, rtol=0.01, atol=1e-9)
    assert_close(found["eigenvalues"], spectrum[:6], rtol=0.03, atol=1e-9)
    assert_close(found["new_tone"] / found["tone"] - 1, spectrum.new_tensor(1e-6), rtol=0.02, atol=0)
    assert plt.imread(picture).std() > 0.05
