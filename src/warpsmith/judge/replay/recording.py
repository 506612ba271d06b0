"""The format of a recording: the length of its JSON, the JSON, and then the bytes to which that refers."""

import struct
from collections.abc import Callable
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

HEADER = struct.Struct("<Q")
SHARED = 0  # the region that is the judge's shared memory, which a recording has no copy of

_WORD = struct.Struct("<Q")

Address = tuple[int, int]  # a region, and an offset in it
Triple = tuple[int, int, int]


class _Model(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_bytes="hex", val_json_bytes="hex")


class Argument(_Model):
    """The bytes of a kernel's parameter, and the pointers among them by their offset."""

    data: bytes
    pointers: dict[int, Address]

    @classmethod
    def of(cls, data: bytes, locate: Callable[[int], Address | None]) -> "Argument":
        """Any aligned word that points into GPU memory is taken as a pointer, even in a struct or a TMA descriptor."""
        offsets = range(0, len(data) - _WORD.size + 1, _WORD.size)
        found = {offset: locate(_WORD.unpack_from(data, offset)[0]) for offset in offsets}
        return cls(data=data, pointers={offset: address for offset, address in found.items() if address})

    def relocated(self, resolve: Callable[[Address], int]) -> bytes:
        data = bytearray(self.data)
        for offset, address in self.pointers.items():
            _WORD.pack_into(data, offset, resolve(address))
        return bytes(data)


class Launch(_Model):
    kind: Literal["launch"] = "launch"
    cubin: int
    name: str
    grid: Triple
    block: Triple
    cluster: Triple  # zeros if it has none
    shared_bytes: int
    carveout: int
    cooperative: bool
    pdl: bool  # whether it may start before the launch that it follows has ended
    arguments: list[Argument]


class Memset(_Model):
    kind: Literal["memset"] = "memset"
    target: Address
    value: int
    element_bytes: Literal[1, 2, 4]
    count: int


class Memcpy(_Model):
    kind: Literal["memcpy"] = "memcpy"
    target: Address
    source: Address
    nbytes: int


class Node(_Model):
    after: list[int]  # the earlier nodes that it waits for
    work: Annotated[Launch | Memset | Memcpy, Field(discriminator="kind")] | None


class Recording(_Model):
    nodes: list[Node]
    outputs: list[tuple[Address, bool]]  # where each is, and whether in the reference's dimension order
    cubins: list[int]  # the size of each; their bytes follow the JSON
    regions: list[int]  # the size of each but `SHARED`; their bytes follow the cubins'


def streams_of(nodes: list[Node]) -> list[int]:
    """A stream for each node, such that nodes which do not wait for each other may run at once."""
    streams: list[int] = []
    last: dict[int, int] = {}  # the latest node of each stream
    for number, node in enumerate(nodes):
        continued = [streams[earlier] for earlier in node.after if last[streams[earlier]] == earlier]
        streams.append(min(continued, default=len(last)))
        last[streams[-1]] = number
    return streams
