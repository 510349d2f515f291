"""Plain transformers with torch's fused AdamW, to time beside hetsuite on the same rows.

It has its default attention and experts, and no compilation or recomputation. On a GPU its weights, gradients and
AdamW's moments are all bfloat16: less work than hetsuite's float32 gradients and main weights.
"""

import time

import torch
import torch.nn.functional as F
import transformers

from tests.support import harness, parity, reward


class Baseline:
    def __init__(self, folder, on_gpu):
        self._device = torch.device("cuda" if on_gpu else "cpu")
        dtype = torch.bfloat16 if on_gpu else torch.float32
        self._model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(self._device)
        self._optimizer = torch.optim.AdamW(self._model.parameters(), lr=1e-6, fused=True)

    def time_steps(self, trace):
        """The seconds and the loss of each step that the run took."""
        step = self._grpo if trace.config.algorithm.recipe == "grpo" else self._sft
        seconds, losses = [], []
        for groups, _ in trace.steps:
            started = time.perf_counter()
            loss = step(groups, trace.config)
            torch.nn.utils.clip_grad_norm_(self._model.parameters(), harness.CLIP)
            self._optimizer.step()
            self._optimizer.zero_grad()
            losses.append(loss.item())  # which waits for the GPU
            seconds.append(time.perf_counter() - started)
        return seconds, losses

    def _sft(self, groups, config):
        """A row at a time, as each fills one of hetsuite's microbatches."""
        self._model.train()
        rows = parity.sequences(groups)
        count = sum(int(scored.sum()) for _, scored in rows)
        total = 0
        for ids, scored in rows:
            inputs = ids[None].to(self._device)
            labels = ids.masked_fill(~scored, -100)[None].to(self._device)
            loss = self._model(inputs, labels=labels, num_items_in_batch=count, use_cache=False).loss
            loss.backward()
            total += loss.detach()
        return total

    def _grpo(self, groups, config):
        """The prompts are equally long and every completion runs to the limit, so nothing is padded."""
        length, temperature = config.sampling.max_completion_length, config.sampling.temperature
        prompts = torch.tensor([group.prefix.tolist() for group in groups for _ in group.branches], device=self._device)
        sampled = self._model.eval().generate(
            prompts, attention_mask=torch.ones_like(prompts), do_sample=True, temperature=temperature, top_k=0,
            min_new_tokens=length, max_new_tokens=length, pad_token_id=0,
        )  # fmt: skip
        rewards = torch.tensor(reward.varied(sampled[:, -length:].tolist()), device=self._device).view(len(groups), -1)
        advantages = ((rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)).view(-1, 1)
        self._model.train()
        rows = max(1, config.batch.max_tokens_per_microbatch // sampled.size(1))
        total = 0
        for ids, advantage in zip(sampled.split(rows), advantages.split(rows), strict=True):
            logits = self._model(ids[:, :-1], logits_to_keep=length, use_cache=False).logits.float() / temperature
            logprobs = -F.cross_entropy(logits.flatten(0, 1), ids[:, -length:].flatten(), reduction="none")
            ratios = (logprobs - logprobs.detach()).exp().view(len(ids), length)
            loss = -(ratios * advantage).mean(1).sum() / len(sampled)
            loss.backward()
            total += loss.detach()
        return total
