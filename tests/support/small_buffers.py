"""A probe that makes a tiny model's saves and updates as many-sided as a large one's, and counts what a save copies."""

import functools
import json
import threading

import torch.distributed as dist
from megatron.core import dist_checkpointing

from suite.device.device import Device
from suite.engine import host_adamw, saving
from suite.engine.roles import TrainRole
from suite.weights import dealing, staging
from suite.weights.background import Writes

SHARD_BYTES, BLOCK_BYTES = 30_000, 1 << 14


def install(folder):
    dealing.SHARD_BYTES, dealing.SMALLEST_SHARE = SHARD_BYTES, 1000
    staging.BLOCK_BYTES = BLOCK_BYTES
    host_adamw.STRETCH_ELEMENTS = 512
    counts = {}

    def counting(owner, name, key, amount):
        original = getattr(owner, name)

        def counted(*given):
            if threading.current_thread() is threading.main_thread():
                counts[key] = counts.get(key, 0) + amount(*given)
            return original(*given)

        setattr(owner, name, counted)

    counting(staging.Staging, "copy", "copied", lambda _, matrix: matrix.nbytes)
    counting(Device, "host_buffer", "pinned", lambda _, size, *__: size)
    counting(Writes, "make_room", "waits for the disk", lambda _: 1)
    counting(saving, "write_file", "files written in the step's thread", lambda *_: 1)
    save, write_file = TrainRole.save, saving.write_file

    def note(kind, value):
        with (folder / f"{kind}-{dist.get_rank()}.jsonl").open("a") as file:
            print(json.dumps(value), file=file)

    def noted_save(role, command):
        counts.clear()
        save(role, command)
        note("saves", counts)

    def noted_write(path, weights):
        note("files", {"checkpoint": path.parent.name, "bytes": sum(weight.nbytes for weight in weights.values())})
        write_file(path, weights)

    @functools.wraps(save_state := dist_checkpointing.save)
    def noted_state(state, *given, **options):
        """Megatron clones whatever is a view."""
        note("views", sum(each.data.untyped_storage().nbytes() != each.data.nbytes for each in state.values()))
        return save_state(state, *given, **options)

    TrainRole.save, saving.write_file, dist_checkpointing.save = noted_save, noted_write, noted_state
