"""`hetsuite data`: rows as the model sees them."""

import re
from collections.abc import Iterator
from itertools import groupby, islice
from pathlib import Path

from rich.console import Console
from rich.text import Text

from suite.batch.groups import Branch, Example, Group
from suite.data.dataset import Data
from suite.data.tokenizer import Tokenizer

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def show(data: Data, tokenizer: Tokenizer, rows: int) -> None:
    console = Console(soft_wrap=True)
    opening, closing = ("⟦", "⟧") if console.encoding.startswith("utf") else ("[[", "]]")

    def write(*pieces: tuple[str, str]) -> None:
        console.print(Text.assemble(*((_printable(text, console.encoding), style) for text, style in pieces)))

    for example in islice(data.train, rows):
        write((_heading(example), "bold"))
        group = example.group
        if len(group.prefix):
            write(("-- shared prefix" if group.branches else "-- prompt", "dim"))
            write((_text(group.prefix.tolist(), group, tokenizer), ""))
        for number, branch in enumerate(group.branches, 1):
            if len(group.prefix) or len(group.branches) > 1:
                write((f"-- sequence {number} of {len(group.branches)}", "dim"))
            runs = _runs(branch, group, tokenizer)
            write(*((f"{opening}{text}{closing}", "green") if scored else (text, "") for text, scored in runs))
        for image in group.images:
            write((f"-- image: {image.path}, {image.size[0]} x {image.size[1]}", "dim"))
        for name, value in example.columns.items():
            write((f"-- {name}: {value!r}", "dim"))
        write()
    write((f"Trained tokens are {opening}marked{closing}.", ""))
    kept = f"Kept {len(data.train):,} for training and {len(data.validation):,} for validation"
    write((f"{kept}; dropped {data.dropped:,}.", "bold"))
    for notice in data.notices:
        write((notice, "yellow"))


def _heading(example: Example) -> str:
    branches = example.group.branches
    tokens = len(example.group.prefix) + sum(len(branch.tokens) for branch in branches)
    trained = sum(int(branch.scored.sum()) for branch in branches)
    labels = f", labels {example.labels}" if example.labels else ""
    return f"{example.source}: {tokens:,} tokens" + (f", {trained:,} trained" if trained else "") + labels


def _text(tokens: list[int], group: Group, tokenizer: Tokenizer) -> str:
    images = {image.mark: image for image in group.images}
    pieces = []
    for image, run in groupby(tokens, images.get):
        own = list(run)
        pieces.append(f"[{len(own)} tokens of {Path(image.path).name}]" if image else tokenizer.spell(own))
    return "".join(pieces)


def _runs(branch: Branch, group: Group, tokenizer: Tokenizer) -> Iterator[tuple[str, bool]]:
    """Each run is decoded after the token before it, since some decoders strip a leading space."""
    tokens, start = branch.tokens.tolist(), 0
    for scored, run in groupby(branch.scored.tolist()):
        end, lead = start + len(list(run)), max(start - 1, 0)
        before, text = _text(tokens[lead:start], group, tokenizer), _text(tokens[lead:end], group, tokenizer)
        yield text[len(before) :] if text.startswith(before) else _text(tokens[start:end], group, tokenizer), scored
        start = end


def _printable(text: str, encoding: str) -> str:
    visible = _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)
    return visible.encode(encoding, "backslashreplace").decode(encoding)
