"""What a worker tells the controller about its time and its device."""

from msgspec import Struct


class Usage(Struct, tag=True):
    memory: dict[str, int] = {}  # the peak of allocated bytes, by phase
