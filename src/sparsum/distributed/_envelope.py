"""The first message that two ranks swap in an exchange. It says which call it belongs to, and holds a short payload."""

import ctypes
import struct
from typing import NamedTuple

import torch
from torch import Tensor

# A payload of up to this many bytes costs less to copy into the envelope than to send by itself.
LONGEST_ENCLOSED = 1 << 17
ENVELOPE_TAG = 0
# MPI promises tags up to 32767, and the last is the farewell's.
_PAYLOAD_TAGS = 32766
_FIELDS = struct.Struct("6q")


class Message(NamedTuple):
    peer: int
    tag: int
    memory: Tensor


class Header(NamedTuple):
    """`step` stands for the exchange's number and kind, and `fault` is the worst that the sender has heard of."""

    step: int
    sent: int
    expected: int
    calls: int
    values: int
    fault: int

    def answers(self, other: "Header") -> bool:
        return (self.step, self.sent, self.expected) == (other.step, other.expected, other.sent)


def fits(payload: Tensor) -> bool:
    return payload.is_cpu and payload.nbytes <= LONGEST_ENCLOSED


def payload_tag(step: int, payload: Tensor) -> int:
    """The tag for a payload that travels by itself, so that it waits for a buffer of its own step and size."""
    return 1 + hash((step, payload.nbytes)) % _PAYLOAD_TAGS


def sealed(header: Header, payload: Tensor | None) -> Tensor:
    memory = bytearray(_FIELDS.pack(*header))
    if payload is not None and fits(payload):
        memory += (ctypes.c_char * payload.nbytes).from_address(payload.data_ptr())
    return torch.frombuffer(memory, dtype=torch.uint8)


def blank() -> Tensor:
    """Room for any envelope, even one from the wrong call: gloo aborts on a message that is too long."""
    return torch.empty(_FIELDS.size + LONGEST_ENCLOSED, dtype=torch.uint8, device="cpu")


def header_of(envelope: Tensor) -> Header:
    return Header(*_FIELDS.unpack(ctypes.string_at(envelope.data_ptr(), _FIELDS.size)))


def unpack(envelope: Tensor, payload: Tensor) -> None:
    ctypes.memmove(payload.data_ptr(), envelope.data_ptr() + _FIELDS.size, payload.nbytes)
