"""The GPU's path through the cache's pages, against attention over whole sequences."""

import numpy as np
import pytest
import torch

from suite.device import decoding
from suite.device.device import Device
from suite.models.families import read_architecture
from suite.rollout.kv_cache import Cache
from tests.support import gpu_branches

pytestmark = pytest.mark.slow
CPU = Device(torch.device("cpu"), gpu=False)


def decode(model):
    """Two prompts with three and two rows. Some rows end on the way, so that pages move."""
    torch.manual_seed(0)
    cache = Cache(model.cache_shape, torch.bfloat16, CPU, page=4)
    cache.resize(30)
    k, v = torch.randn(2, 11, 2, 8).bfloat16()
    cache.add(np.array([8, 3]), np.array([3, 2]), np.array([30, 30]))(0, k, v)
    histories = [(k[:8], v[:8])] * 3 + [(k[8:], v[8:])] * 2
    for step in range(10):
        cache.advance()
        q, (k, v) = torch.randn(len(histories), 8, 8).bfloat16(), torch.randn(2, len(histories), 1, 2, 8).bfloat16()
        histories = [
            (torch.cat([keys, k[row]]), torch.cat([values, v[row]])) for row, (keys, values) in enumerate(histories)
        ]
        for got, query, history in zip(cache.attend(0, q, k[:, 0], v[:, 0], scale=0.5), q, histories, strict=True):
            qkv = (x.double().transpose(0, 1) for x in (query[None], *history))
            want = torch.nn.functional.scaled_dot_product_attention(*qkv, scale=0.5, enable_gqa=True)
            torch.testing.assert_close(got.double(), want[:, 0], atol=0.02, rtol=0)
        if step in (4, 6):
            cache.retire(np.arange(len(histories)) == 1)
            del histories[1]


def test_one_call_reads_every_page(tiny_model):
    with gpu_branches.simulated() as ran:
        decode(read_architecture(tiny_model()))
    assert ran.count("_flash_attention_forward") == 1 + 10 and "bmm.dtype" not in ran


def test_a_kernel_that_fails_its_check_is_left_out(tiny_model, monkeypatch):
    right, told = gpu_branches._flash_forward, []

    def reads_whole_pages(*arguments, seqused_k, **options):
        return right(*arguments, seqused_k=torch.full_like(seqused_k, 16), **options)

    monkeypatch.setattr(gpu_branches, "_flash_forward", reads_whole_pages)
    monkeypatch.setattr(decoding, "notify", told.append)
    with gpu_branches.simulated() as ran:
        decode(read_architecture(tiny_model()))
    assert ran.count("_flash_attention_forward") == 1 and "will be slower" in told[0]
