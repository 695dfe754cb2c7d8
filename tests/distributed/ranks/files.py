"""Run on every rank: files load and save as they do in one process, in many small chunks."""

import bz2
import gzip

import numpy as np
import pytest
import scipy.sparse
import torch
from oracle import dense, sparse
from serial_oracle import WORLD, assert_same, distribute, on_first_rank, sampled, shared_folder

import sparsum as ss
import sparsum.distributed as sd
from sparsum._text import lines as _text
from sparsum.distributed import _comm, _load, _save
from sparsum.io import _edge_list

BANNER = "%%MatrixMarket matrix "
ROWS = "".join(f"{1 + k * 7 % 11} {1 + k % 5} {k}.5\n" for k in range(40))
LOWER = "".join(f"{i} {j} {i - j}\n" for i in range(1, 10) for j in range(1, i) if (i + j) % 3)
N_LOWER, HEAD = LOWER.count("\n"), "% a long head\n" * 30
TEXTS = {
    "duplicates.mtx": f"{BANNER}coordinate real general\n{HEAD}11 5 40\n{ROWS}",
    "windows.mtx": f"\ufeff{BANNER}coordinate real general\n11 5 40\n\n{ROWS}\n\n".replace("\n", "\r\n"),
    "mac.mtx": f"{BANNER}coordinate real general\n11 5 40\n{ROWS.strip()}".replace("\n", "\r"),
    "skew.mtx": f"{BANNER}coordinate integer skew-symmetric\n9 9 {N_LOWER}\n{LOWER}",
    "both.mtx": f"{BANNER}coordinate integer symmetric\n9 9 {N_LOWER + 1}\n{LOWER}1 8 4\n",
    "array.mtx": f"{BANNER}array real general\n8 7\n" + "".join(f"{k % 3 * k}\n% no row\n" for k in range(56)),
    "triangle.mtx": f"{BANNER}array complex hermitian\n9 9\n" + "".join(f"{k % 4} 0\n" for k in range(45)),
    "empty.mtx": f"{BANNER}coordinate pattern general\n3 2 0\n",
    "late_real.csv": "a title\nsource,target,weight\n" + "".join(f"{k},{k % 7},{k}\n" for k in range(150)) + "3,200,.5",
    "integers.tsv": "from\tto\tweight\n" + "".join(f"{k % 9}\t{k}\t{2**60 + k}\n" for k in range(130)),
    "matrix.tns": ROWS,
    "undirected.txt": "# Undirected graph\n" + LOWER,
    "twice.txt": "# Undirected graph\n" + "".join(f"{k} {(k + 1) % 60}\n{(k + 1) % 60} {k}\n" for k in range(60)),
}
FAULTS = {
    "outside.mtx": f"{BANNER}coordinate real general\n11 5 41\n{ROWS}12 1 1\n",
    "short.mtx": f"{BANNER}coordinate real general\n11 5 100000000000\n{ROWS}",
    "long.mtx": f"{BANNER}coordinate real general\n11 5 30\n{ROWS}".replace("\n", "\r\n"),
    "long_array.mtx": f"{BANNER}array real symmetric\n3 3\n" + "1\n" * 70,
    "pair.mtx": f"{BANNER}coordinate integer symmetric\n9 9 {N_LOWER + 1}\n{LOWER}1 3 4\n",
    "word.txt": "1 2\n" * 140 + "1 x\n",
    "counts.txt": "9 140\n" + "1 2\n" * 140,
    "cut.txt": "# entries: 141 before the end mark\n" + "1 2\n" * 140,
    "binary.txt": "1 2\n" * 140 + "\0\n",
}
PACKERS = {"": bytes, ".gz": gzip.compress, ".bz2": bz2.compress}


def written(folder, texts):
    paths = {
        folder / (name + suffix): pack(text.encode())
        for name, text in texts.items()
        for suffix, pack in PACKERS.items()
    }
    on_first_rank(lambda: [path.write_bytes(data) for path, data in paths.items()])
    return [path for path in paths if path.suffix != ".bz2" or "array" in path.name]


def archives(folder):
    matrix = scipy.sparse.random_array((12, 10), density=0.4, rng=0, dtype=np.float32)
    kinds = {name: matrix.asformat(name) for name in ("csr", "csc", "coo", "dia")} | {"bsr": matrix.tobsr((3, 2))}
    coords = np.asfortranarray(np.stack(matrix.coords))

    def write():
        for name, kind in kinds.items():
            scipy.sparse.save_npz(folder / f"{name}.npz", kind, compressed=name != "csc")
        np.savez(folder / "coords.npz", format="coo", shape=matrix.shape, coords=coords, data=matrix.data)

    on_first_rank(write)
    return [folder / f"{name}.npz" for name in [*kinds, "coords"]]


def loads_as_one_process_does(folder):
    paths = written(folder, TEXTS) + archives(folder)
    for number, path in sampled(enumerate(paths)):
        split = number // 2 % 2
        A = sd.load(path, split=split)
        assert (A.format, A.split) == (("csr", "csc")[split], split)
        assert A.lshape == distribute(A.gather(), "even").lshape
        assert_same(A, ss.io.load(path))
    for path in (paths[0], paths[-1]):
        assert_same(sd.load(path, dtype=torch.bfloat16), ss.io.load(path, dtype=torch.bfloat16))
    options = {"ids": (1, 0), "size": (12, 12), "symmetric": True, "reduce": "amax", "rows": [3, 0, 3, 11]}
    assert_same(sd.load(folder / "matrix.tns", **options), ss.io.load(folder / "matrix.tns", **options))
    assert sd.load(paths[0], split=None).lshape == (11, 5)


def refuses_as_one_process_does(folder):
    for path in sampled(written(folder, FAULTS)):
        with pytest.raises(ValueError, match="line") as serial:
            ss.io.load(path)
        with pytest.raises(ValueError, match="line") as caught:
            sd.load(path)
        assert str(caught.value).endswith(str(serial.value))
        assert len(set(_comm.objects_of_all(WORLD, str(caught.value)))) == 1
    (cube, *_), good = written(folder, {"cube.tns": "1 2 3 1.0\n"}), folder / "matrix.tns"
    with pytest.raises(ValueError, match="shape"):
        sd.load(cube, split=1)
    with pytest.raises(FileNotFoundError, match=r"absent\.tns"):
        sd.load(folder / "absent.tns" if WORLD.rank == WORLD.size - 1 else good)
    with pytest.raises(ValueError, match="split"):
        sd.load(good, split=2)


def saves_as_one_process_does(folder):
    cases = [
        ("a.mtx", "csr", torch.complex128, "uneven"),
        ("a.mtx.gz", "csc", torch.float32, "uneven"),
        ("a.csv", "csr", torch.bool, "even"),
        ("a.tns", "csc", torch.int64, "replicated"),
        ("a.npz", "csr", torch.bfloat16, "uneven"),
        ("a.npz", "csc", torch.float64, "uneven"),
        ("a.h5ad", "csr", torch.float32, "uneven"),
        ("a.parquet", "csc", torch.int32, "even"),
    ]
    for name, format, dtype, how in cases:
        whole = (sparse(13, 9, format=format) * 9).to(dtype)
        sd.save(folder / name, distribute(whole, how))
        saved = ss.io.load(folder / name, dtype=dtype)
        assert_same(saved, whole)
        assert_same(sd.load(folder / name, dtype=dtype, rows=slice(2, 11)), whole[2:11])
        assert name != "a.npz" or saved.format == scipy.sparse.load_npz(folder / name).format == format


def tensors_come_back(folder):
    for name, shape, how in [
        ("t.tns", (9, 3, 4), "uneven"),
        ("t.npz", (2, 3, 4, 2), "even"),
        ("v.npz", (9,), "uneven"),
    ]:
        whole = sparse(*shape)
        sd.save(folder / name, distribute(whole, how))
        assert_same(ss.io.load(folder / name), whole)
        assert_same(sd.load(folder / name), whole)


def dense_arrays_come_back(folder):
    path = folder / "x.npy"
    for whole, how in [(dense(0, 2), "even"), (dense(5) > 0, "replicated"), (dense(9, 2, 3), "uneven")]:
        sd.save(path, distribute(whole, how))
        assert_same(torch.from_numpy(np.load(path)), whole)
        assert_same(sd.load(path, split=None if how == "replicated" else 0), whole)
        on_first_rank(lambda: None)  # All have read it.
    on_first_rank(lambda: np.save(path, np.asfortranarray(whole.numpy().astype(">f8"))))
    assert_same(sd.load(path, dtype=torch.float32), whole.float())
    on_first_rank(lambda: (folder / "cut.npy").write_bytes(path.read_bytes()[:-1]))
    for cause, fault in [
        ("no whole", lambda: sd.load(folder / "cut.npy")),
        ("cannot hold", lambda: sd.load(path, dtype=torch.int32)),
        ("means nothing", lambda: sd.load(path, header=True)),
        ("saved as .npy", lambda: sd.save(folder / "x.mtx", distribute(whole, "even"))),
    ]:
        with pytest.raises(ValueError, match=cause):
            fault()


def a_failed_save_keeps_the_old_file(folder, patch):
    A, path = distribute(sparse(13, 9, format="csr"), "uneven"), folder / "a.csv"
    before, chunks_written = (path.read_bytes(), sorted(folder.iterdir())), iter(range(2))

    def fills_the_disk(entries, separator, base):
        if next(chunks_written, None) is None:
            raise OSError(28, "No space left on device")
        return b"0,0,1\n"

    patch.setattr(_edge_list, "table_body", fills_the_disk)
    for fault, cause, target, matrix in [
        (OSError, "No space", path, A),
        (ValueError, "complex", path, A * 1j),
        (ValueError, "fill_value", folder / "a.npz", A + 1),
        (ValueError, "format", folder / "a.docx", A),
        (FileNotFoundError, "nowhere", folder / "nowhere" / "a.npz", A),
    ]:
        with pytest.raises(fault, match=cause):
            sd.save(target, matrix)
    assert (path.read_bytes(), sorted(folder.iterdir())) == before


def run():
    torch.manual_seed(0)
    with shared_folder() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(_text, "BLOCK", 50)
        patch.setattr(_load, "ROUND", 40)
        patch.setattr(_save, "CHUNK", 7)
        loads_as_one_process_does(folder)
        refuses_as_one_process_does(folder)
        saves_as_one_process_does(folder)
        tensors_come_back(folder)
        dense_arrays_come_back(folder)
        a_failed_save_keeps_the_old_file(folder, patch)
