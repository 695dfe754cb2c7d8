"""One job runs every check that ends well, since starting ranks takes longer than the checks do.

A third argument names a way for the last rank to desert afterwards.
"""

import sys

import contract
import desertion
import files
import operations
import safeguards
import scripts
import solvers
from serial_oracle import WORLD, on_first_rank, sampled

SLOW = [scripts.run, solvers.run, contract.nothing_densifies]

for check in (contract.run, safeguards.run, files.run, operations.run, *sampled(SLOW)):
    check()
on_first_rank(lambda: None)
print(f"all {WORLD.size} ranks agree", flush=True)
for way in sys.argv[3:]:
    desertion.run(way)
