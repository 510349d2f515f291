"""Using each of Megatron's groups once, as the run will.

torch makes a group's NCCL communicator at its first use, and NCCL connects two ranks when they first talk. Left to
the run, that memory would be taken at the first backward pass's peak.
"""

from collections.abc import Collection

import torch
import torch.distributed as dist
from megatron.core import parallel_state as mpu
from torch import Tensor

from suite.common import heartbeat
from suite.device.device import Device


def use_once(names: Collection[str], device: Device) -> None:
    """Every rank of the pool must call this, with its communicators' names. Only Megatron's are used here."""
    uses = {
        "tp": (mpu.get_tensor_model_parallel_group(), [_all_reduce, _all_gather]),
        "cp": (mpu.get_context_parallel_group(), [_all_reduce, _all_to_all]),
        "pp": (mpu.get_pipeline_model_parallel_group(), [_batched_sends]),
        "pp next": (mpu.get_pipeline_model_parallel_group(), [_single_sends]),  # and so "pp previous"
        "embd": (mpu.get_embedding_group(check_initialized=False), [_all_reduce]),  # None on inner stages
        "mp": (mpu.get_model_parallel_group(), [_all_reduce]),
        "dp_cp": (mpu.get_data_parallel_group(with_context_parallel=True), [_all_gather]),
        "ep": (mpu.get_expert_model_parallel_group(), [_all_to_all, _all_gather]),
        "expt_dp": (mpu.get_expert_data_parallel_group(), [_all_gather]),
        "tp_cp": (mpu.get_tensor_and_context_parallel_group(), [_all_reduce]),
    }
    for name, (group, operations) in uses.items():
        if name in names and group is not None:
            heartbeat.beat()
            for operation in operations:
                operation(torch.zeros(group.size(), device=device.handle), group)
    device.synchronize()


def _all_reduce(tensor: Tensor, group: dist.ProcessGroup) -> None:
    dist.all_reduce(tensor, group=group)


def _all_gather(tensor: Tensor, group: dist.ProcessGroup) -> None:
    dist.all_gather_into_tensor(tensor, tensor.new_zeros(1), group=group)


def _all_to_all(tensor: Tensor, group: dist.ProcessGroup) -> None:
    dist.all_to_all_single(torch.empty_like(tensor), tensor, group=group)


def _batched_sends(tensor: Tensor, group: dist.ProcessGroup) -> None:
    """To and from both neighbours."""
    operations = []
    for peer in sorted({mpu.get_pipeline_model_parallel_prev_rank(), mpu.get_pipeline_model_parallel_next_rank()}):
        operations.append(dist.P2POp(dist.isend, tensor, peer, group))
        operations.append(dist.P2POp(dist.irecv, torch.empty_like(tensor), peer, group))
    for work in dist.batch_isend_irecv(operations):
        work.wait()


def _single_sends(tensor: Tensor, group: dist.ProcessGroup) -> None:
    """Each stage in turn with the next, and back. With two stages, Megatron has the second send in the pool's group."""
    stages = dist.get_process_group_ranks(group)
    for stage, earlier in enumerate(stages):
        later = stages[(stage + 1) % len(stages)]
        pair_group = dist.group.WORLD if len(stages) == 2 and stage == 1 else group
        for source, target in ((earlier, later), (later, earlier)):
            if dist.get_rank() == source:
                dist.send(tensor, target, pair_group)
            elif dist.get_rank() == target:
                dist.recv(tensor, source, pair_group)
