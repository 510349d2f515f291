"""What a worker tells the controller about its time and its device."""

from msgspec import Struct


class Usage(Struct, tag=True):
    pass
