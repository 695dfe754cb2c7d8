"""Compile the Triton kernels for GPUs that are not here, and read the machine code.

    python tests/kernels/cuda/compile_kernels.py          a sample, as in CI
    python tests/kernels/cuda/compile_kernels.py --all    every tile of every kernel, which is slow

Calls go through the back end's own functions and Triton's own specialisation. Only the launch is left out.
"""

import argparse
import functools
import itertools
import re
import subprocess
import tempfile
import types

import torch
import triton
from triton.backends.compiler import GPUTarget

from sparsum._kernels import cuda
from sparsum._kernels.cuda import launch, rows, schedule
from sparsum._kernels.semirings import SEMIRINGS

ARCHITECTURES = (80, 90)
FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
INDICES = (torch.int32, torch.int64)
START = launch.Launch.__call__


def identities(argument):
    if isinstance(argument, tuple):
        return tuple(map(identities, argument))
    return id(argument) if torch.is_tensor(argument) else getattr(argument, "data", argument)


def compiled_by(call, architecture):
    """The kernels that `call` would launch on such a GPU. Each is started twice, since the second start is our own."""
    kernels = []

    def compile_only(self, *arrays):
        kernel, started = self.kernel.warmup(*arrays, *self.fixed, grid=self.grid, **launch.OPTIONS), []
        kernel.module, kernel._run = "loaded", lambda *given: started.append(identities(given))
        for _ in range(2):
            START(self, *arrays)
        assert started[0] == started[1], "the second start differs from Triton's"
        kernels.append(kernel)

    driver = types.SimpleNamespace(
        get_current_device=lambda: architecture,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", architecture, launch.WARP),
    )
    triton.runtime.driver.set_active(driver)
    launch.Launch.__call__ = compile_only
    call()
    assert kernels
    return kernels


@functools.cache
def dump(kernel, option):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, option, file.name], text=True)


def inspect(kernel):
    """The kernel's registers and its widest load in bytes, having checked what must hold for all."""
    usage = {name: int(size) for name, size in re.findall(r"(\w+):(\d+)", dump(kernel, "-res-usage"))}
    assert usage["STACK"] == usage["LOCAL"] == 0, f"registers spill: {usage}"
    ptx = kernel.asm["ptx"]
    assert not re.search(r"\s(atom|red)\.", ptx), "an atomic"
    loads = re.findall(r"ld\.global(?:\.v(\d))?\.[a-z](\d+)", ptx)
    return usage["REG"], max(int(count or 1) * int(bits) // 8 for count, bits in loads)


def loop_has_barrier(kernel):
    """Whether threads exchange a tile through shared memory at each step, because two layouts differ."""
    code = [(int(at, 16), text) for at, text in re.findall(r"/\*(\w{4,5})\*/\s+(.*?);", dump(kernel, "-sass"))]
    jumps = [(int(found[1], 16), at) for at, text in code if (found := re.search(r"BRA.* 0x(\w+)", text))]
    loops = [(start, stop) for start, stop in jumps if start < stop]
    assert loops
    return any(start <= at <= stop for start, stop in loops for at, text in code if "BAR" in text)


def case(function, dtype, index, width, layout="rows", strategy="lane", length=4, option=None):
    """A call on two rows of `length` entries, and the bytes that it should load at once from its dense operand."""
    ptr, idx = torch.tensor([0, length, 2 * length], dtype=index), torch.zeros(2 * length, dtype=index)
    values, shape = torch.zeros(2 * length, dtype=dtype), (2 * length, width)
    dense = {
        "rows": lambda: torch.zeros(shape, dtype=dtype),
        "columns": lambda: torch.zeros(shape[::-1], dtype=dtype).T,
        "unaligned": lambda: torch.zeros(2 * length, width + 1, dtype=dtype)[:, 1:],
        "expanded": lambda: torch.zeros((), dtype=dtype).expand(shape),
    }[layout]()
    factors = [(idx, torch.zeros(2, 3, width, dtype=dtype)), (None, dense[:, None]), (idx, dense[:, None])] * 2
    calls = {
        "spmm": lambda: cuda.kernels.spmm(ptr, idx, values, idx if option else None, dense),
        "semiring": lambda: cuda.kernels.spmm(ptr, idx, values, None, dense, SEMIRINGS[option]),
        "sddmm": lambda: cuda.kernels.sddmm(ptr, idx, dense.contiguous() if option else dense, dense),
        "segment_reduce": lambda: cuda.kernels.segment_reduce(dense, ptr, option),
        "scatter_sum": lambda: cuda.kernels.scatter_sum(values, idx, 2),
        "entry_dots": lambda: cuda.kernels.entry_dots(2 * length, 3, factors[:option]),
        "entry_sums": lambda: cuda.kernels.entry_sums(ptr, idx, 3, values[:, None], factors[:option]),
    }

    def call():
        schedule.forced = strategy
        calls[function]()

    return call, min(16, (width & -width) * dtype.itemsize) if layout == "rows" else 0


SAMPLE = [
    ("spmm", torch.float32, torch.int32, 1),
    ("spmm", torch.float64, torch.int64, 1, "rows", "warp", 128, True),
    ("spmm", torch.bfloat16, torch.int32, 64, "rows", "even", 200),
    ("spmm", torch.float32, torch.int32, 12, "rows", "warp", 16, True),
    ("spmm", torch.float16, torch.int64, 33, "columns", "warp", 32),
    ("semiring", torch.float32, torch.int32, 16, "rows", "warp", 16, "min_plus"),
    ("semiring", torch.bool, torch.int32, 64, "rows", "even", 200, "or_and"),
    ("sddmm", torch.float32, torch.int32, 64),
    ("segment_reduce", torch.float32, torch.int32, 1, "rows", "warp", 32, "amax"),
    ("entry_dots", torch.float16, torch.int64, 8, "rows", "lane", 4, 4),
    ("entry_sums", torch.float64, torch.int32, 16, "rows", "lane", 4, 3),
]


def every_case():
    """Every tile with each dtype, and each kernel's options on a narrow, a wide and a column-major tile."""
    shares = [("lane", 4), *(("warp", length) for length in (16, 32, 64, 128)), ("even", 200)]
    for dtype in FLOATS:
        most = 16 // dtype.itemsize
        # An odd number of vectors, so that no longer vector divides the width.
        widths = [vector * count for vector in (1, 2, 4, 8) if vector <= most for count in (1, 3, 7, 15, 31)]
        tiles = [(width, "rows") for width in (*widths, 2 * most)] + [(2, "columns"), (7, "columns"), (2, "unaligned")]
        for index, tile in itertools.product(INDICES, [*tiles, (8, "expanded")]):
            yield from (("spmm", dtype, index, *tile, *share) for share in shares)
            yield "sddmm", dtype, index, *tile
        for index, tile in itertools.product(INDICES, [(1, "rows"), (64, "rows"), (7, "columns")]):
            yield "sddmm", dtype, index, *tile, "lane", 4, True
            yield from (("entry_dots", dtype, index, *tile, "lane", 4, count) for count in (2, 3, 4))
            for share in (shares[0], *shares[-2:]):
                yield "spmm", dtype, index, *tile, *share, True
                yield from (("segment_reduce", dtype, index, *tile, *share, reduce) for reduce in rows.SIGNS)
                yield from (("entry_sums", dtype, index, *tile, *share, count) for count in (1, 2, 3))
        yield from (("scatter_sum", dtype, torch.int64, 1, "rows", *share) for share in shares)


def check(cases):
    seen, failures = {}, []
    for described, architecture in itertools.product(cases, ARCHITECTURES):
        call, vector_bytes = case(*described)
        try:
            kernels = compiled_by(call, architecture)
            for kernel in kernels:
                if kernel.hash not in seen:
                    seen[kernel.hash] = inspect(kernel)
            assert seen[kernels[0].hash][1] >= vector_bytes, f"no load of {vector_bytes} bytes"
            is_plain_product = described[0] == "spmm" and "rows" in described
            assert not (is_plain_product and loop_has_barrier(kernels[0])), "a barrier in the loop"
        except AssertionError as error:
            failures.append(described)
            print(f"{described} for sm_{architecture}: {error}", flush=True)
    assert not failures
    print(f"{len(seen)} kernels compiled, with at most {max(seen.values())[0]} registers")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--all", action="store_true")
    check(every_case() if parser.parse_args().all else SAMPLE)
