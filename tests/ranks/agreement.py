"""One job runs every check that ends well, since starting ranks takes longer than the checks do."""

import contract
import files
import operations
import scripts
import solvers
from serial_oracle import WORLD

for checks in (contract, files, operations, scripts, solvers):
    checks.run()
print(f"rank {WORLD.rank} of {WORLD.size} agrees")
