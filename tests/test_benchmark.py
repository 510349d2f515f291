"""The benchmark's parts. Running it takes minutes, so no test does."""

import importlib
import json
from pathlib import Path

import pytest

from suite.controller.inputs import read_inputs
from suite.controller.preflight import load_checked
from tests.support import tiny
from tests.support.harness import ROOT, read_lines

SIDE = """
import sys
sys.path.append({folder!r})
from turns import wait_for_turn
held = []
while True:
    wait_for_turn(taken=len(held))
    held.append(bytes(range(256)) * 2**17)
    with open({log!r}, "a") as log:
        log.write(sys.argv[1][-3])
"""


@pytest.fixture
def benchmark(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tools")
    return lambda name: importlib.import_module(f"benchmark.{name}")


def test_sides_take_turns_and_their_memory_is_read(tmp_path, benchmark):
    turns, script = benchmark("turns"), tmp_path / "side.py"
    script.write_text(SIDE.format(folder=str(turns.HERE), log=str(tmp_path / "order")))
    with turns.Side(str(script), {"kind": "a"}) as one, turns.Side(str(script), {"kind": "b"}) as other:
        found = turns.alternate("test", [one, other], 3, 1)
    assert (tmp_path / "order").read_text() == "abbaab"
    assert [(turn.number, turn.report["taken"]) for turn in found[1]] == [(0, 1), (1, 2), (2, 3)]
    assert 3 * 2**25 < one.peak < 5 * 2**25

    script.write_text("print('no such model')")
    with pytest.raises(SystemExit, match="no such model"), turns.Side(str(script), {}):
        pass


@pytest.mark.parametrize("name", ["sft", "dpo", "long"])
def test_both_sides_get_the_same_tokens(tmp_path, tiny_model, benchmark, name):
    cases, data = benchmark("cases"), tmp_path / "problems.jsonl"
    data.write_text(
        "".join(json.dumps({"question": f"{n} + 1?", "answer": f"It is {n + 1}."}) + "\n" for n in range(9))
    )
    inputs, case = cases.Inputs(str(tiny_model(max_position_embeddings=1024)), data, tmp_path), cases.STEPS[name]
    rows = inputs.rows(case, 1)
    assert inputs.flops(case, rows, 0, 4) > 0
    ours = read_inputs(load_checked(Path(inputs.for_hetsuite(case, rows)), ())[0]).data.train
    for index, row in enumerate(read_lines(Path(inputs.for_trl(case, rows)["rows"]))):
        group, prompt = ours[index].group, row.pop("prompt")
        chats = [prompt + reply for reply in row.values()] or [prompt]
        wanted = tiny.tokenizer().apply_chat_template(chats, add_generation_prompt=not row, return_dict=False)
        found = [[*group.prefix, *branch.tokens] for branch in group.branches] or [group.prefix.tolist()]
        assert found == [ids[:-1] if name == "dpo" else ids for ids in wanted]  # a pair ends at its stop tokens
        assert len(group.prefix) == 512 or name != "long"
