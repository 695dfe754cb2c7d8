"""How long a rank waits for a message. A cut link is silent, so only a time limit tells it from a slow rank."""

import math
import os

VARIABLE = "SPARSUM_TIMEOUT"
# That of torch.distributed, so that both engines behave alike.
DEFAULT_SECONDS = 1800.0
# gloo counts nanoseconds in 64 bits, and a year is as good as no limit.
_LONGEST_SECONDS = 365 * 24 * 3600.0


def chosen_seconds() -> float | None:
    if not (text := os.environ.get(VARIABLE)):
        return None
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds >= 1:
        raise ValueError(f"{VARIABLE} must be a number of seconds from 1 up, or inf, not {text!r}")
    return min(seconds, _LONGEST_SECONDS)


def silence(rank: int, seconds: float) -> str:
    return (
        f"rank {rank} has waited {seconds:g} s for a message: a host or a link may be down. "
        f"If another rank is only slow, set {VARIABLE} to more seconds"
    )
