"""One job runs every check that ends well, since starting ranks takes longer than the checks do.

A third argument names a way for the last rank to desert afterwards.
"""

import sys

import contract
import contractions
import desertion
import everyday
import files
import graphs
import meshes
import operations
import preconditioners
import safeguards
import scripts
import solvers
import spectra
from serial_oracle import WORLD, on_first_rank, sampled

SLOW = [scripts.run, solvers.run, contract.nothing_densifies]
TABLES = [operations.run, everyday.run, contractions.run, graphs.run, meshes.run]

for check in (
    contract.run,
    safeguards.run,
    files.run,
    *TABLES,
    *sampled(SLOW),
    *sampled([spectra.run]),
    *sampled([preconditioners.run]),
):
    check()
on_first_rank(lambda: None)
print(f"all {WORLD.size} ranks agree", flush=True)
for way in sys.argv[3:]:
    desertion.run(way)
