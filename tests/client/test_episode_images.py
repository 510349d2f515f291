import numpy as np
import pytest

from suite.controller.inputs import read_inputs
from suite.controller.preflight import load_checked
from suite.data.image_processor import ImageProcessor, read_image
from suite.data.row_images import ShownImages
from suite.environments.calls import ToolCall
from tests.support import vision
from tests.support.harness import train, write_config
from tests.support.toolbox import open_toolbox

pytestmark = pytest.mark.slow
WORLD = '''
import PIL.Image

def screen(shade): return PIL.Image.new("RGB", (8, 8), (shade, 0, 0))

def look():
    """Look."""
    return [{"type": "text", "text": "no <image> but "}, {"type": "image", "image": screen(7)}]

class Screens:
    def reset(self): return ["start", screen(1)]
    def step(self, action): return screen(100 + len(action)), 0, False

def seen(images, completions, completion_ids):
    for own, messages in zip(images, completions):
        shades = [image.getpixel((0, 0))[0] for image in own if image.size == (8, 8)]
        assert shades == [1, *(100 + len(turn["content"]) for turn in messages[:-1:2])]
    return [len(own) + sum(ids) % 7 for own, ids in zip(images, completion_ids)]
'''


def test_an_environments_images_reach_the_sampler_the_trainer_and_the_rewards(tmp_path):
    (tmp_path / "world.py").write_text(WORLD)
    trace = train(
        tmp_path, vision.saved("qwen3_vl"), recipe="grpo", dataset=vision.write_rows(tmp_path, "grpo", count=4),
        environment=f"{tmp_path}/world.py:Screens", reward_funcs=f"{tmp_path}/world.py:seen", reward_workers=1,
        max_turns=3, max_completion_length=60, train_iters=1, beta=0, tool_workers=1, reward_retries=0, report=True,
    )  # fmt: skip
    assert trace.column("turns")[0] > 2 and trace.column("logprob_gap")[0] < 1e-4
    assert max(len(row["images"]) for row in trace.completions) >= 4
    assert 'src="data:image/png;base64,' in (trace.config.run.output_dir / "report.html").read_text()
    ((groups, _),) = trace.steps
    assert any((branch.tokens < 0).any() for group in groups for branch in group.branches)


def test_a_tools_image_is_written_as_the_template_writes_a_users(tmp_path):
    (tmp_path / "world.py").write_text(WORLD)
    spec = f"{tmp_path}/world.py:look"
    config, models = load_checked(write_config(tmp_path, vision.saved("qwen3_vl"), recipe="grpo", tools=spec), ())
    inputs = read_inputs(config.model_copy(update={"data": config.data.model_copy(update={"max_length": 9999})}))
    with open_toolbox(tmp_path / "seen", tools=spec) as toolbox:
        reply = toolbox.call([ToolCall("look")], 0).result()
    shown = ShownImages.through(ImageProcessor(models["policy"].tower), reply.images)
    assert read_image(shown.images[0]).getpixel((0, 0)) == (7, 0, 0)

    def around_the_image(messages):
        tokens = np.array(inputs.dialogues[""].between(messages, shown))
        first, *_, last = np.flatnonzero(tokens < 0)
        return tokens[first - 5 : last + 2].tolist()

    assert around_the_image(reply.messages) == around_the_image([{"role": "user", "content": "but <image>"}])
