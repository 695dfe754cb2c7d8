import re

import pytest
from launch import ENGINES, TESTS, launch
from oracle import finish, start_python

from sparsum.distributed._timeout import chosen_seconds

RANKS = TESTS / "ranks"
# Each engine takes every nth case of the long tables. The engines only carry bytes, so they take different ones,
# and on three ranks, where blocks are first empty, they cover the tables between them.
EVERY_NTH = {1: 7, 2: 5, 3: 2, 7: 23}
# A launch costs seconds a rank, so these jobs go on to test a desertion. The others must end well.
ENDINGS = {
    ("mpi", 3): "catches an error",
    ("mpi", 7): "exits",
    ("torch", 3): "catches an error",
    ("torch", 7): "exits",
}


def assert_deserted(way, status, output):
    assert status != 0, output
    assert "parting" in output, output
    assert "went on" not in output, output
    if way.startswith("raises"):
        assert "ZeroDivisionError" in output, output
    if way == "falls silent":
        assert re.search("has waited 4 s|Timed out waiting 4000ms", output), output
    if way == "catches an error":
        assert "different calls" in output, output


@pytest.mark.parametrize("ranks", EVERY_NTH)
@pytest.mark.parametrize("engine", ENGINES)
def test_ranks_agree_with_the_serial_program(engine, ranks):
    sample, backend = ((ENGINES.index(engine) + ranks) % 2, EVERY_NTH[ranks]), "cpu" if ranks == 2 else "portable"
    launcher, way = "torchrun" if (engine, ranks) == ("torch", 2) else engine, ENDINGS.get((engine, ranks))
    status, output = launch(launcher, ranks, RANKS / "agreement.py", *sample, *[way] * bool(way), backend=backend)
    assert f"all {ranks} ranks agree" in output, output
    if way:
        assert_deserted(way, status, output)
    else:
        assert status == 0, output


@pytest.mark.parametrize(
    "way",
    [
        "raises",
        "is killed",
        "falls silent",
        "raises before MPI starts",
        "exits from its own MPI program",
        "exits from another comm",
    ],
)
def test_a_rank_that_leaves_ends_an_mpi_job(way):
    assert_deserted(way, *launch("mpi", 2, RANKS / "desertion.py", way))


def test_a_rank_that_leaves_ends_a_torch_job():
    ways = ["raises", "is killed", "falls silent", "exits before any message"]
    _, output = launch("torch", 2, RANKS / "desertion.py", *[word for way in ways for word in ("+", way)][1:])
    for way, (own, status) in zip(ways, re.findall(r"(.*?)job ended with (\d)", output, re.DOTALL), strict=True):
        assert_deserted(way, int(status), own)


@pytest.mark.parametrize("text", ["soon", "0", "-5", "nan"])
def test_a_time_limit_that_is_no_duration_is_refused(text, monkeypatch):
    monkeypatch.setenv("SPARSUM_TIMEOUT", text)
    with pytest.raises(ValueError, match="SPARSUM_TIMEOUT must be"):
        chosen_seconds()


def test_a_process_that_is_launched_as_one_of_several_but_is_alone():
    code = """
        import os, sys, pytest
        import sparsum.distributed as sd
        assert sys.excepthook is sys.__excepthook__ and "mpi4py" not in sys.modules
        os.environ["SLURM_STEP_NUM_TASKS"] = "2"
        sys.modules["mpi4py"] = None
        with pytest.raises(ImportError, match="mpi4py"):
            sd.MPI_WORLD.size
        del os.environ["SLURM_STEP_NUM_TASKS"]
        print(sd.MPI_WORLD, (sd.sparse_csr_matrix([[1, 2], [0, 3]], split=0) * 2).tocsc().gather().sum())

        del sys.modules["mpi4py"], sd.MPI_WORLD._engine
        from mpi4py import MPI
        for name in ("SLURM_STEP_NUM_TASKS", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "WORLD_SIZE"):
            os.environ[name] = "2"
            with pytest.raises(RuntimeError, match=f"{name}=2.*MPI sees one"):
                sd.array([1], split=0)
            assert sd.array([1], split=0, comm=MPI.COMM_SELF).sum() == 1
            del os.environ[name]
        assert sys.excepthook is sys.__excepthook__
    """
    assert "Communicator(rank=0, size=1) tensor(12)" in finish(start_python(code))
