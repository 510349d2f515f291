import subprocess
import sys

import pytest

from tests.support.harness import ROOT

# In a process of its own, since importing Megatron on a CPU changes torch for good.
TWO_EQUAL_RANKS = """
import types, torch
from suite.engine import cpu_shim
cpu_shim.install()
from megatron.core.tensor_parallel import mappings
from suite.engine import megatron_fixes
megatron_fixes.install()

group = types.SimpleNamespace(size=lambda: 2)
torch.distributed.all_reduce = lambda tensor, group: tensor.mul_(2)
x = torch.ones(2, 3, requires_grad=True)
mappings._CopyToModelParallelRegion.apply(x, group).backward(torch.ones(3, 2).T)
print(x.grad.sum().item(), mappings._ReduceFromModelParallelRegion.apply(torch.ones(3, 2).T, group).sum().item())
"""


@pytest.mark.slow
def test_a_tensor_that_is_not_contiguous_is_still_summed_over_the_ranks():
    command = [sys.executable, "-c", TWO_EQUAL_RANKS]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert done.stdout.split() == ["12.0", "12.0"], done.stderr
