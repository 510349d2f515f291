"""The rows and the settings of both sides, and the arithmetic that a step needs."""

import itertools
import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from suite.batch.groups import Array, Branch, Group
from suite.batch.microbatch import lay_out
from suite.device.flops import pass_flops
from suite.models.families import read_architecture
from suite.models.hub import model_folder

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GENERATIONS = 8
LR = 1e-6
Row = dict[str, list[Any]]  # in TRL's form


@dataclass(frozen=True)
class Case:
    title: str
    recipe: str
    rows: int  # per step
    trl_micro_batch: int  # rows, pairs or completions
    new_tokens: int = 0
    prompt_tokens: int = 0  # 0: the question as it is


STEPS = {
    "sft": Case("SFT, 8 rows", "sft", 8, 1),
    "dpo": Case("DPO, 4 pairs", "dpo", 4, 1),
    "grpo": Case("GRPO, 2 x 8, 64 new tokens", "grpo", 2, 4, new_tokens=64),
    "long": Case("GRPO, 512-token prompts, 2 x 8, 32 new tokens", "grpo", 2, 1, new_tokens=32, prompt_tokens=512),
}


class Inputs:
    def __init__(self, model: str, data: Path, folder: Path) -> None:
        import transformers

        if not Path(model).is_dir():
            model = str(model_folder(model))
        self.model, self.folder, self._numbers = str(Path(model).resolve()), folder, itertools.count()
        self._architecture = read_architecture(Path(model))
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(model)
        try:
            records = [json.loads(line) for line in data.read_text().splitlines() if line.strip()]
            self._problems = [(record["question"], record["answer"]) for record in records]
        except (ValueError, KeyError, TypeError) as error:
            sys.exit(f"{data} must be JSON Lines with `question` and `answer`: {error!r}")
        if len(records) < 2:
            sys.exit(f"{data} must have at least two rows.")

    def rows(self, case: Case, steps: int) -> list[Row]:
        """In the file's order. The rejected answer is that of the next question."""
        found = []
        for index in range(case.rows * steps):
            (question, answer), (_, other) = self._problem(index), self._problem(index + 1)
            asked = self._long_prompt(index, case.prompt_tokens) if case.prompt_tokens else question
            replies = {"sft": {"completion": answer}, "dpo": {"chosen": answer, "rejected": other}}.get(case.recipe, {})
            found.append({"prompt": _said("user", asked)} | {k: _said("assistant", v) for k, v in replies.items()})
        return found

    def for_trl(self, case: Case, rows: list[Row]) -> dict[str, Any]:
        size = case.rows * (GENERATIONS if case.new_tokens else 1)
        settings = {
            "output_dir": str(self._new("trl")),
            "per_device_train_batch_size": case.trl_micro_batch,
            "gradient_accumulation_steps": size // case.trl_micro_batch,
            "learning_rate": LR,
            "max_steps": len(rows) // case.rows,
        }
        settings |= (
            _sampling(case) | {"shuffle_dataset": False}
            if case.new_tokens
            else {"train_sampling_strategy": "sequential"}
        )
        return {"recipe": case.recipe, "model": self.model, "rows": self._write(rows), "settings": settings}

    def for_hetsuite(self, case: Case, rows: list[Row], **more: Any) -> str:
        """The path of a config."""
        chats = [
            {"messages": row["prompt"] + row.get("completion", row.get("chosen", []))}
            | ({"rejected_response": row["rejected"][0]["content"]} if "rejected" in row else {})
            | ({"images": row["images"]} if "images" in row else {})
            for row in rows
        ]
        if case.new_tokens:
            more |= _sampling(case) | {"reward_funcs": f"{Path(__file__).with_name('reward.py')}:never_constant"}
        return self._config(
            recipe=case.recipe,
            dataset=self._write(chats),
            global_batch_size=case.rows * (GENERATIONS if case.new_tokens else 1),
            train_iters=len(rows) // case.rows,
            **more,
        )

    def for_text(self, rows: int, length: int) -> str:
        """A config whose first step is one microbatch of rows with this many tokens."""
        dataset = self._write([{"text": self._text(0, 2 * rows * length)}])
        sizes = {"global_batch_size": rows, "max_length": length, "max_tokens_per_microbatch": rows * length}
        return self._config(recipe="pretrain", dataset=dataset, train_iters=2, **sizes)

    def flops(self, case: Case, rows: list[Row], step: int, new_tokens: float | None) -> float:
        """Without padding or recomputation, with shared starts once and the head only at scored tokens."""
        groups = []
        for row in rows[step * case.rows : (step + 1) * case.rows]:
            prompt = self._ids(row["prompt"], prompt=True)
            tails = [self._ids(row["prompt"] + reply)[len(prompt) :] for key, reply in row.items() if key != "prompt"]
            tails = tails or [np.zeros(round(new_tokens or 0), np.int32)] * GENERATIONS
            groups.append(Group(prompt, [Branch(tail, np.ones(len(tail), bool)) for tail in tails]))
        # A pass of the reference, or the sampling, comes on top of the training pass.
        batch, passes = lay_out(groups, share_prefixes=True), [True] if case.recipe == "sft" else [True, False]
        return sum(pass_flops(self._architecture, batch, True, backward, False) for backward in passes)

    def _problem(self, index: int) -> tuple[str, str]:
        return self._problems[index % len(self._problems)]

    def _text(self, first: int, tokens: int) -> str:
        """At least that many tokens of solved problems."""
        parts, count = [], 0
        while count <= tokens:
            parts.append("\n".join(self._problem(first + len(parts))) + "\n\n")
            count += len(self._tokenizer.encode(parts[-1], add_special_tokens=False)) - 1
        return "".join(parts)

    def _long_prompt(self, index: int, tokens: int) -> str:
        """Other problems with their solutions, cut to fit, and then the question. No two prompts start alike."""
        question = "\n\n" + self._problem(index)[0]
        ids = self._tokenizer.encode(self._text(100 + 7 * index, tokens), add_special_tokens=False)
        prompts = (self._tokenizer.decode(ids[:size]) + question for size in range(tokens, -1, -1))
        return next((text for text in prompts if len(self._ids(_said("user", text), prompt=True)) <= tokens), question)

    def _ids(self, messages: list[dict[str, str]], prompt: bool = False) -> Array:
        ids = self._tokenizer.apply_chat_template(messages, add_generation_prompt=prompt, return_dict=False)
        return np.array(ids, np.int32)

    def _config(self, **settings: Any) -> str:
        common = {"model": self.model, "output_dir": str(self._new("run")), "torch_dtype": "float32", "lr": LR}
        common |= {"lr_decay_style": "constant", "dataset_shuffle": False, "logging_steps": 1}
        (path := self._new("config.yaml")).write_text(json.dumps(common | settings))
        return str(path)

    def _write(self, rows: list[Any]) -> str:
        (path := self._new("rows.jsonl")).write_text("".join(json.dumps(row) + "\n" for row in rows))
        return str(path)

    def _new(self, name: str) -> Path:
        return self.folder / f"{next(self._numbers)}-{name}"


def _said(role: str, text: str) -> list[dict[str, str]]:
    return [{"role": role, "content": text}]


def _sampling(case: Case) -> dict[str, Any]:
    return {"num_generations": GENERATIONS, "max_completion_length": case.new_tokens, "temperature": 1.0, "beta": 0.0}
