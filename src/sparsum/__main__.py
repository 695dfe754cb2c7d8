"""`python -m sparsum`."""

import sys

from _sparsum_command.main import main

if __name__ == "__main__":
    sys.exit(main())
