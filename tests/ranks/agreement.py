"""One job runs every check that ends well, since starting ranks takes longer than the checks do."""

import contract
import files
import operations
import scripts
from serial_oracle import WORLD

for checks in (contract, files, operations, scripts):
    checks.run()
print(f"rank {WORLD.rank} of {WORLD.size} agrees")
