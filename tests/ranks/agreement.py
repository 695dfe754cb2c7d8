"""One job runs every check that ends well, since starting ranks takes longer than the checks do."""

import contract
import files
import operations
import scripts
import solvers
from serial_oracle import WORLD, sampled

SLOW = [scripts.run, solvers.run, contract.nothing_densifies]

for check in (contract.run, files.run, operations.run, *sampled(SLOW)):
    check()
print(f"rank {WORLD.rank} of {WORLD.size} agrees")
