"""Telling the command line from a program that imports the library."""

import os
import sys


def is_starting() -> bool:
    """Whether this process is the `sparsum` script, or `python -m sparsum` on its way to `__main__`."""
    program = sys.argv[0] if sys.argv else ""
    if program == "-m":  # Python's placeholder until it has found the module, whose name precedes the arguments.
        return sys.orig_argv[-len(sys.argv) :][:1] in (["sparsum"], ["-msparsum"])
    return os.path.basename(program) in ("sparsum", "sparsum.exe")
