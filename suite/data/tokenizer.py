"""The model's tokenizer, with the chat template and the stop tokens that the run uses."""

import copy
import hashlib
import json
import re
from functools import cached_property
from pathlib import Path
from typing import Any

from suite.common.errors import ConfigError
from suite.config.data import DataSettings
from suite.data.template import ChatTemplate, template_source
from suite.data.turn_marks import any_of
from suite.data.windows import WINDOW, Encoded, encode_in_windows

_TAGS = ("<think>", "</think>", "<answer>", "</answer>")  # rewards read these, even where they are special tokens


class Tokenizer:
    def __init__(self, model_dir: Path, settings: DataSettings, trust_remote_code: bool) -> None:
        self._arguments = (model_dir, settings, trust_remote_code)
        self._hf = _load(model_dir, trust_remote_code)
        self._backend = self._hf.backend_tokenizer
        # tokenizer.json may ask for both, which would change rows in silence.
        self._backend.no_truncation()
        self._backend.no_padding()
        self.size: int = max(self._hf.get_vocab().values()) + 1

        framed = self._backend.encode("a")
        frame = framed.special_tokens_mask
        self.opening: list[int] = framed.ids[: frame.index(0)] if 0 in frame else []  # BOS, if it adds one
        self.closing: list[int] = framed.ids[len(frame) - frame[::-1].index(0) :] if 0 in frame else []

        declared = [self._hf.eos_token_id, *_configured_stops(model_dir)]
        stops = [token for token in declared if token is not None and 0 <= token < self.size]
        if not stops:
            raise ConfigError(f"{model_dir} names no stop token. Set eos_token in tokenizer_config.json.")
        self.eos_token_id: int = stops[0]
        self.template = self._template(settings, stops)
        if self.template:
            # A base model's generation config does not know the tokens that its template ends turns with.
            stops += self._hf.convert_tokens_to_ids(self.template.marks.stops)
        self.stop_tokens: tuple[int, ...] = tuple(dict.fromkeys(stops))
        if self._hf.pad_token_id is None:  # whoever loads the export needs one to make batches
            self._hf.pad_token = self._hf.convert_ids_to_tokens(self.eos_token_id)
        self.pad_token_id: int = self._hf.pad_token_id

    def __reduce__(self) -> tuple[Any, ...]:
        return Tokenizer, self._arguments

    def _template(self, settings: DataSettings, stops: list[int]) -> ChatTemplate | None:
        if settings.chat_template:
            self._hf.chat_template = template_source(settings.chat_template, self._hf, bool(self.opening))
        elif (path := self._arguments[0] / "chat_template.json").is_file():  # an older processor's, which knows images
            self._hf.chat_template = json.loads(path.read_bytes())["chat_template"]
        if not self._hf.chat_template:
            return None
        return ChatTemplate(self._hf, settings.chat_template_kwargs, [self.spell([stop]) for stop in stops])

    def encode(self, text: str) -> Any:
        """A `tokenizers.Encoding` of exactly this text, with `ids` and `offsets`."""
        return self._backend.encode(text, add_special_tokens=False)

    def locate(self, text: str) -> Encoded:
        """The tokens of a text of any length, with their places in it."""
        return encode_in_windows(self.encode, text)

    def encode_literally(self, text: str) -> list[int]:
        """What looks like a special token stays ordinary text."""
        return self._literal_backend.encode(text, add_special_tokens=False).ids

    @cached_property
    def _literal_backend(self) -> Any:
        backend = copy.deepcopy(self._backend)
        backend.encode_special_tokens = True
        return backend

    @cached_property
    def special_texts(self) -> list[str]:
        return [token.content for token in self._backend.get_added_tokens_decoder().values() if token.special]

    def encode_framed(self, text: str) -> list[int]:
        """With the special tokens that `tokenizer(text)` adds."""
        if len(text) > WINDOW:
            return [*self.opening, *self.locate(text).ids.tolist(), *self.closing]
        return self._backend.encode(text).ids

    def decode(self, batch: list[list[int]]) -> list[str]:
        """Text as rewards read it: without special tokens, and with any reasoning between <think> tags."""
        if self.template and (tags := self.template.marks.think_tags):
            markup = any_of([*tags, *self._unread.values()])
            return [markup.sub(lambda found: tags.get(found[0], ""), self.spell(tokens)) for tokens in batch]
        return [self.spell([token for token in tokens if token not in self._unread]) for tokens in batch]

    @cached_property
    def _unread(self) -> dict[int, str]:
        added = self._backend.get_added_tokens_decoder()
        return {i: token.content for i, token in added.items() if token.special and token.content not in _TAGS}

    def spell(self, tokens: list[int]) -> str:
        """The text of tokens, special ones included. Ids that only pad a model's vocabulary have none."""
        return self._backend.decode([token for token in tokens if 0 <= token < self.size], skip_special_tokens=False)

    @property
    def response_template(self) -> dict[str, Any] | None:
        """transformers' description of how to parse the model's replies, if its makers wrote one."""
        return self._hf.response_template

    def opened_reasoning(self, prompt: Any) -> str:
        """The <think> with which an array of tokens ends, or nothing."""
        found = re.search(r"<think>\s*\Z", self.spell(prompt[-8:].tolist()))
        return found[0] if found else ""

    def token_id(self, text: str) -> int:
        tokens = self.encode(text).ids
        if len(tokens) != 1:
            raise ConfigError(f"{text!r} is {len(tokens)} tokens for this model. Choose text that is one token.")
        return tokens[0]

    def save(self, folder: Path, *, chat_template: bool = True, pad_token_id: int | None = None) -> None:
        """Leave the template out of an embedding model: sentence-transformers 6 applies any that it finds."""
        saved = copy.copy(self._hf)
        saved.chat_template = self._hf.chat_template if chat_template else None
        if pad_token_id not in (None, self.pad_token_id):
            saved = copy.deepcopy(saved)  # a shallow copy shares its special tokens
            saved.pad_token = saved.convert_ids_to_tokens(pad_token_id)
        saved.save_pretrained(folder)

    @cached_property
    def classifier_pad_token_id(self) -> int:
        """A pad token that no text ends with, if there is one, since a classifier skips the pads at the end.

        It is a special token already: making another one special would change how texts are split.
        """
        special = {i: token.content for i, token in self._hf.added_tokens_decoder.items() if token.special}
        unknown, endings = self._hf.unk_token_id, {*self.stop_tokens, *self.closing}
        named = sorted(special, key=lambda i: ("pad" not in special[i].lower(), i != unknown, i))
        return next((i for i in (self.pad_token_id, *named) if i not in endings), self.pad_token_id)

    @cached_property
    def longest_token(self) -> int:
        return max(map(len, self._hf.get_vocab()))

    @cached_property
    def fingerprint(self) -> str:
        parts = [self._backend.to_str(), self._hf.chat_template, self._hf.special_tokens_map, self.stop_tokens]
        return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()


def _load(model_dir: Path, trust_remote_code: bool) -> Any:
    from transformers import AutoTokenizer

    fix = "Copy the model's tokenizer.json and tokenizer_config.json there."
    try:
        tokenizer = AutoTokenizer.from_pretrained(model_dir, trust_remote_code=trust_remote_code)
    except Exception as error:  # `tokenizers` raises plain Exception for a damaged file
        raise ConfigError(f"The tokenizer in {model_dir} cannot be loaded: {error}\n{fix}") from None
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ConfigError(f"The tokenizer in {model_dir} gives no offsets, which loss masks need. {fix}")
    # Given only a config.json, transformers 5 builds a tokenizer with nothing but special tokens.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise ConfigError(f"{model_dir} has no tokenizer. {fix}")
    return tokenizer


def _configured_stops(model_dir: Path) -> list[int]:
    """As in transformers, the model's config counts only where there is no generation config."""
    for path in (model_dir / "generation_config.json", model_dir / "config.json"):
        if path.is_file():
            try:
                stops = json.loads(path.read_bytes()).get("eos_token_id")
                return [] if stops is None else list(map(int, stops if isinstance(stops, list) else [stops]))
            except (ValueError, TypeError, AttributeError) as error:
                raise ConfigError(f"{path} cannot be read: {error}. Correct its eos_token_id.") from None
    return []
