import pytest
import torch

from suite.weights.stream import buckets, stream_bytes, whole_weights


@pytest.mark.parametrize("bucket_bytes", [1, 22, 64, 4096])
def test_weights_of_several_dtypes_pass_through_one_stream_unchanged(bucket_bytes):
    """Odd sizes leave the wider values unaligned, unless the plan pads before them."""
    weights = {
        "odd": torch.randn(3, 3).bfloat16(),
        "bias": 100 + torch.rand(7) / 100,
        "scalar": torch.tensor(0.5).bfloat16(),
        "table": torch.randint(2**40, (5, 2)),
        "flags": torch.rand(3) < 0.5,
    }
    shapes = {name: tuple(weight.shape) for name, weight in weights.items()}
    own_dtypes = {"bias": "float32", "table": "int64", "flags": "bool"}

    def arriving():
        ends = [buckets(shapes, bucket_bytes, torch.bfloat16, "cpu", own_dtypes) for _ in range(2)]
        for sent, received in zip(*ends, strict=True):
            for name, first, rows in sent:
                rows.copy_(weights[name].view(-1, rows.size(1))[first : first + len(rows)])
            assert sent.data.nbytes <= max(bucket_bytes, 16)  # a row of the table
            received.data.copy_(sent.data)
            yield from received

    torch.testing.assert_close(dict(whole_weights(arriving(), shapes)), weights, rtol=0, atol=0)
    assert stream_bytes(shapes, torch.bfloat16, own_dtypes) == sum(weight.nbytes for weight in weights.values())
