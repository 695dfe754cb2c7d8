"""Running a command, and turning any failure into one line and an exit status."""

import importlib
import io
import os
import signal
import sys
import warnings
from collections.abc import Sequence

from _sparsum_command.arguments import UsageError, parser
from _sparsum_command.output import plain

_FAILED, _MISUSED, _INTERRUPTED = 1, 2, 128 + signal.SIGINT


def _run(argv: Sequence[str] | None) -> None:
    try:
        options = vars(parser().parse_args(argv))
    except SystemExit:  # --help or --version has been printed
        return
    importlib.import_module(f"sparsum._cli.{options.pop('command')}").run(**options)


def _tell(kind: str, message: object) -> None:
    print(f"sparsum: {kind}: {plain(message)}", file=sys.stderr)


def _explain(error: BaseException) -> tuple[str, int]:
    match error:
        case UsageError():
            return str(error), _MISUSED
        case KeyboardInterrupt():
            return "interrupted", _INTERRUPTED
        case MemoryError():
            return f"out of memory: {error}".removesuffix(": "), _FAILED
        case BrokenPipeError():
            return "the output was closed before all of it was written", _FAILED
        case OSError(filename=str() as name, strerror=str() as cause):
            return f"{name}: {cause}", _FAILED
        case ValueError() | OSError() | ImportError() | ArithmeticError():
            return str(error), _FAILED
    return f"{type(error).__name__}: {error}", _FAILED


def _drop_unwritable_output() -> None:
    """Python flushes once more as it exits, and would report the same failure again."""
    try:
        print(end="", flush=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        # Warnings wait for the end, so that an error stands alone.
        with warnings.catch_warnings(record=True) as caught:
            warnings.filterwarnings("ignore", "Sparse (CSR tensor support is in beta|invariant checks)")
            _run(argv)
        print(end="", flush=True)
    except (Exception, KeyboardInterrupt) as error:
        message, status = _explain(error)
        _drop_unwritable_output()
        _tell("error", message)
        return status
    for message in dict.fromkeys(str(warning.message) for warning in caught):
        _tell("warning", message)
    return 0
