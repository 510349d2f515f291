"""Rows with images as people have them."""

import base64
import functools
import http.server
import io
import json
import shutil
import threading

import numpy as np
import PIL.Image
import pyarrow
import pyarrow.parquet
import pytest

from launchers.cli.preview import show
from suite.controller.inputs import read_inputs
from suite.controller.preflight import load_checked
from suite.data.image_processor import decode, read_image
from tests.support import vision
from tests.support.harness import write_config

pytestmark = pytest.mark.slow
PIXELS = np.random.default_rng(0).integers(256, size=(2, 8, 12, 3), dtype=np.uint8)


def encoded(picture, kind="PNG", **options):
    file = io.BytesIO()
    picture.save(file, kind, **options)
    return file.getvalue()


A, B = (encoded(PIL.Image.fromarray(each)) for each in PIXELS)
DATA_URL = "data:image/png;base64," + base64.b64encode(A).decode()


def load(folder, rows, name="rows.jsonl", **settings):
    folder.mkdir(exist_ok=True)
    for file, content in (("a.png", A), ("b.png", B)):
        if not (folder / file).exists():
            (folder / file).write_bytes(content)
    if name.endswith(".parquet"):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / name)
    else:
        (folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    path = write_config(folder, vision.saved("qwen3_vl"), dataset=folder / name, **settings)
    return read_inputs(load_checked(path, ())[0])


def chat(question, **columns):
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": "ok"}], **columns}


def parts(image):
    return [image, {"type": "text", "text": "what?"}]


def sequences(example):
    return [[*example.group.prefix, *branch.tokens] for branch in example.group.branches]


def test_every_form_of_row_gives_the_same_tokens(tmp_path, capsys):
    rows = [
        chat("<image>what?", images=["a.png"]),
        chat("what?", images="a.png"),
        chat("what?", image=str(tmp_path / "a.png")),
        chat("<image>what?", Images='["a.png"]'),
        chat("<image>what?", images=[{"bytes": None, "path": "a.png"}]),
        chat("<image>what?", images=[DATA_URL.partition(",")[2]]),
        chat(parts({"type": "image"}), images=["a.png"]),
        chat(parts({"type": "image", "image": f"file://{tmp_path}/a.png"})),
        chat(parts({"type": "image_url", "image_url": {"url": DATA_URL}})),
        {"messages": json.dumps(chat(parts({"type": "image", "path": "a.png"}))["messages"])},
        {
            "conversations": [{"from": "human", "value": "<image>what?"}, {"from": "gpt", "value": "ok"}],
            "image": "a.png",
        },
        {"question": "what?", "answer": "ok", "image": "a.png"},
    ]
    inputs = load(tmp_path, rows)
    table = load(tmp_path, [chat("what?", image={"bytes": A, "path": "gone.png"})], "rows.parquet")
    examples = [*inputs.data.train, *table.data.train]
    assert inputs.data.notices == table.data.notices == [] and len(examples) == len(rows) + 1
    assert all(sequences(each) == sequences(examples[0]) for each in examples) and min(sequences(examples[0])[0]) < 0
    for example in examples:
        (image,) = example.group.images
        assert np.array_equal(read_image(image), PIXELS[0])
    show(inputs.data, inputs.tokenizer, rows=1)
    assert f"[{image.tokens} tokens of a.png]" in capsys.readouterr().out


def test_images_are_read_upright_and_in_colour():
    colour, grey = PIL.Image.fromarray(PIXELS[0]), PIXELS[0, :, :, 0]
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    assert np.array_equal(decode(encoded(colour, exif=exif)), np.rot90(PIXELS[0], -1))
    assert np.array_equal(decode(encoded(colour, "WEBP", lossless=True)), PIXELS[0])
    for picture in (PIL.Image.fromarray(grey), PIL.Image.fromarray(grey.astype(np.uint16) * 257)):
        assert np.array_equal(decode(encoded(picture)), np.stack([grey] * 3, axis=2))
    palette = colour.quantize(16)
    assert np.array_equal(decode(encoded(palette)), palette.convert("RGB"))
    assert decode(encoded(PIL.Image.new("RGBA", (1, 1), (9, 9, 9, 0)))).getpixel((0, 0)) == (255, 255, 255)


def test_a_faulty_row_is_dropped_with_its_line(tmp_path):
    (tmp_path / "cut.png").write_bytes(A[:100])
    (tmp_path / "text.png").write_text("no picture")
    PIL.Image.new("RGB", (40, 40)).save(tmp_path / "large.jpg")
    faults = [
        (chat("<image>", images=["gone.png"]), "is missing"),
        (chat("<image>", images=["cut.png"]), "cannot be read"),
        (chat("<image><image>", images=["a.png"]), "differ in number"),
        (chat("<image>", images=["large.jpg"]), "over 1,000 pixels"),
        (chat("<image>", images=["http://127.0.0.1:1/a.png"]), "set `fetch_images: true`"),
        (chat("x", videos=["a.mp4"]), "`videos`, and video and audio are not supported"),
        (chat([{"type": "input_audio", "input_audio": {}}]), "`input_audio`, and video and audio are not supported"),
        (chat("<image>" + "x" * 30, images=["a.png"]), "would cut an image"),
    ]
    rows = [row for row, _ in faults] + [
        chat("x" * 30 + "<image>", images=["a.png"]),
        chat("<image>", image="text.png"),
    ]
    data = load(tmp_path, rows, image_pixel_limit=1000, max_length=30, truncation_strategy="left").data
    assert len(data.train) == 1 and data.dropped == len(faults) + 1
    for line, (_, reason) in enumerate(faults, 1):
        assert any(reason in notice and f"rows.jsonl:{line}" in notice for notice in data.notices), reason


def test_a_changed_image_is_a_change_of_data_and_a_moved_folder_is_none(tmp_path):
    rows = [chat("<image>", images=["a.png"]), chat("<image>", images=["late.png"])]
    first = load(tmp_path / "here", rows).data.train
    shutil.copytree(tmp_path / "here", tmp_path / "there")
    moved = load(tmp_path / "there", rows).data.train
    assert moved.fingerprint == first.fingerprint and "there" in moved[0].group.images[0].path
    (tmp_path / "here/a.png").write_bytes(B)
    assert load(tmp_path / "here", rows).data.train.fingerprint != first.fingerprint
    (tmp_path / "here/late.png").write_bytes(B)
    assert len(load(tmp_path / "here", rows).data.train) == 2


def test_addresses_are_fetched_once_and_never_by_a_queued_job(tmp_path, monkeypatch):
    asked = []

    class Files(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            asked.append(self.path)

    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Files, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        rows = [chat("<image>", images=[f"http://127.0.0.1:{server.server_port}/{name}.png"]) for name in "aab"]
        fetched = load(tmp_path, rows[:2], fetch_images=True).data.train
        monkeypatch.setenv("HETSUITE_MODULES", str(tmp_path))
        in_job = load(tmp_path, rows, fetch_images=True).data.train
        server.shutdown()
    assert asked == ["/a.png"] and len(fetched) == len(in_job) == 2
    assert np.array_equal(read_image(in_job[0].group.images[0]), PIXELS[0])


@pytest.mark.parametrize("recipe", ["embedding", "reranker", "generative_reranker"])
def test_queries_and_documents_keep_their_own_images(tmp_path, recipe):
    rows = [
        {"query": "q", "positive": "<image>", "negative": "<image>"}
        | {"positive_images": [["a.png"]], "negative_images": [["b.png"]]},
        {"query": "q", "positive": {"bytes": None, "path": "a.png"}, "negative": {"bytes": None, "path": "b.png"}},
        {"query": "q", "positive": "p", "negative": "n", "image": "b.png"},
    ]
    labels = {f"{recipe}_positive_token": "y", f"{recipe}_negative_token": "n"} if "generative" in recipe else {}
    listed, inline, asked = load(tmp_path, rows, recipe=recipe, max_length=999, **labels).data.train
    a, b = (image.mark for image in listed.group.images)
    assert sequences(listed) == sequences(inline)
    assert [min(tokens) for tokens in sequences(listed)[-2:]] == [a, b]
    assert min(sequences(asked)[0]) == b
