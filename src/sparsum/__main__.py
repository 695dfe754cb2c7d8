"""`python -m sparsum`."""

import sys

from sparsum._cli.main import main

if __name__ == "__main__":
    sys.exit(main())
