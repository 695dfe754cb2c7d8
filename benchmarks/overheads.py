"""What sparsum costs beside its kernels: a tiny call, the time to the first product, and a training step's memory."""

import os
import subprocess
import sys
import tempfile
import time
import timeit
import warnings

import torch

import sparsum as ss

FIRST_PRODUCT = """
import torch, sparsum as ss
ss.coo_tensor(torch.randint({n}, (2, {entries})), torch.rand({entries}), ({n}, {n})).tocsr() @ torch.rand({n})
"""
TRAINING_STEP = """
import torch, sparsum as ss
def operands(n, entries):
    crow = torch.arange(n + 1) * (entries // n)
    columns = torch.randint(n // 5, (n, 5)).add_(torch.arange(5) * (n // 5)).flatten()
    A = ss.csr_tensor(crow, columns, torch.rand(entries), (n, n), requires_grad=True)
    return A, torch.rand(n, 16).requires_grad_()
def status(field):
    return next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith(field))
A, X = operands(2000, 10_000)
(A @ X).sum().backward()
A, X = operands(200_000, 1_000_000)
open("/proc/self/clear_refs", "w").write("5")
before = status("VmRSS")
(A @ X).sum().backward()
print((status("VmHWM") - before) / 1024)
"""


def process_seconds(code, **environment):
    start = time.perf_counter()
    subprocess.run([sys.executable, "-c", code], check=True, env=os.environ | environment)
    return time.perf_counter() - start


def tiny_call():
    dense, x = torch.rand(20, 10) * (torch.rand(20, 10) < 0.3), torch.rand(10)
    best = {}
    for name, matrix in [("sparsum", ss.asarray(dense)), ("torch", dense.to_sparse_csr())] * 10:
        best[name] = min(best.get(name, 1), timeit.timeit(lambda matrix=matrix: matrix @ x, number=2000) / 2000)
    ours, theirs = best["sparsum"] * 1e6, best["torch"] * 1e6
    print(f"A @ x, 20 x 10: {ours:.1f} us against {theirs:.1f} us for torch's CSR, ratio {ours / theirs:.2f}")


def first_product(n, entries):
    code, rounds = FIRST_PRODUCT.format(n=n, entries=entries), []
    for _ in range(3):
        with tempfile.TemporaryDirectory() as cache:
            runs = ["import torch", code, code]
            rounds.append([process_seconds(run, NUMBA_CACHE_DIR=cache) for run in runs])
    base, cold, warm = map(min, zip(*rounds, strict=True))
    print(f"first product, {entries:,} entries: {warm / base:.2f} times `import torch` warm, {cold / base:.2f} cold")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    tiny_call()
    first_product(20, 60)
    first_product(10_000, 100_000)
    if sys.platform == "linux":
        megabytes = float(subprocess.check_output([sys.executable, "-c", TRAINING_STEP]))
        print(f"forward and backward at 200,000 squared: {megabytes:.0f} MB beyond the operands")
