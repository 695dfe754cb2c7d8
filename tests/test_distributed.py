import os

import pytest
from launch import ENGINES, TESTS, launch
from oracle import finish, start_python

RANKS = TESTS / "ranks"
# Each engine takes every nth case of the long tables. The engines only carry bytes, so they take different ones,
# and on three ranks, where blocks are first empty, they cover the tables between them.
EVERY_NTH = {1: 7, 2: 5, 3: 2, 7: 23}


@pytest.mark.parametrize("ranks", EVERY_NTH)
@pytest.mark.parametrize("engine", ENGINES)
def test_ranks_agree_with_the_serial_program(engine, ranks):
    sample, backend = ((ENGINES.index(engine) + ranks) % 2, EVERY_NTH[ranks]), "cpu" if ranks == 2 else "portable"
    status, output = launch(engine, ranks, RANKS / "agreement.py", *sample, backend=backend)
    assert status == 0, output
    assert all(f"rank {rank} of {ranks} agrees" in output for rank in range(ranks)), output


@pytest.mark.parametrize("way", ["raises", "exits", "is killed"])
@pytest.mark.parametrize("engine", ENGINES)
def test_a_rank_that_leaves_ends_the_job(engine, way):
    status, output = launch(engine, 2, RANKS / "desertion.py", way)
    assert status != 0
    assert "multiplied" in output
    assert "went on" not in output
    assert way != "raises" or "ZeroDivisionError" in output


@pytest.mark.parametrize("way", ["raises before MPI starts", "exits from another communicator"])
def test_a_rank_that_leaves_early_ends_the_job(way):
    status, output = launch("mpi", 2, RANKS / "early_desertion.py", way)
    assert status != 0
    assert "leaving" in output
    assert "went on" not in output


def test_a_program_without_distributed_arrays_is_left_alone():
    code = """
        import sys
        sys.excepthook(ValueError, ValueError(), None)
        print("MPI started:", "mpi4py" in sys.modules)
    """
    assert "MPI started: False" in finish(start_python(code, env=os.environ | {"PMI_SIZE": "2"}))


def test_one_process_needs_no_mpi_but_several_do():
    code = """
        import os, sys, pytest
        sys.modules["mpi4py"] = None
        import sparsum.distributed as sd
        os.environ["PMI_SIZE"] = "2"
        with pytest.raises(ImportError, match="mpi4py"):
            sd.MPI_WORLD.size
        del os.environ["PMI_SIZE"]
        print(sd.MPI_WORLD, (sd.sparse_csr_matrix([[1, 2], [0, 3]], split=0) * 2).tocsc().gather().sum())
    """
    assert "Communicator(rank=0, size=1) tensor(12)" in finish(start_python(code))
