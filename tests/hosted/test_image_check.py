"""The check with images must notice what would otherwise be wrong in silence."""

import json

import numpy as np
import pytest
import transformers

from suite.batch import image_places
from suite.hosted import image_encoder
from suite.hosted.trace import trace
from suite.models.tower import WITH_TOWER
from tests.support import vision

pytestmark = [pytest.mark.slow, pytest.mark.thorough]


def plain_positions(patch):
    def positions(distinct, placed, segments, keys):
        counted = [np.arange(len(history))[-len(own) :] for own, history in zip(segments, keys, strict=True)]
        return np.tile(np.concatenate(counted), (3, 1))

    patch.setattr(image_places, "_positions", positions)


def no_deepstack(patch):
    encode = image_encoder.ImageEncoder.encode
    patch.setattr(image_encoder.ImageEncoder, "encode", lambda *given: encode(*given)[:1])


@pytest.mark.parametrize("fault", [plain_positions, no_deepstack])
def test_a_model_whose_images_would_be_wrong_takes_only_text(monkeypatch, fault):
    fault(monkeypatch)
    model = trace(json.loads((vision.saved("qwen3_vl") / "config.json").read_text()) | {WITH_TOWER: True})
    assert model.tower is None and "logits differ" in model.why_no_images
    assert not any("visual" in name for name in model.weights)


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "smolvlm", "gemma3", "llava"])
def test_full_size_configs_pass(family):
    fields = transformers.CONFIG_MAPPING[family]().to_dict()
    model = trace(fields | {WITH_TOWER: True})
    assert model.tower, model.why_no_images
    assert model.tower.two_way == (family == "gemma3")
    assert list(model.verdict.refused_cuts) == ([1, 2] if family.startswith("qwen3_vl") else [])
