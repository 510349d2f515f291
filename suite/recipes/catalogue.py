"""Each recipe's page, by its name in the config."""

from collections.abc import Callable, Iterator
from typing import Any

from suite.client.run import Run
from suite.common.metrics import Metrics
from suite.recipes import dpo, embedding, gkd, grpo, kto, ppo, reranker, rm, sft

Recipe = Callable[[Run, Any], Iterator[Metrics]]

TRAIN: dict[str, Recipe] = {
    "sft": sft.sft,
    "pretrain": sft.sft,
    "embedding": embedding.embedding,
    "reranker": reranker.reranker,
    "generative_reranker": reranker.reranker,
    "dpo": dpo.dpo,
    "kto": kto.kto,
    "rm": rm.rm,
    "grpo": grpo.grpo,
    "ppo": ppo.ppo,
    "gkd": gkd.gkd,
}
# Most recipes validate by running their own page on the validation rows, with updates off.
VALIDATE: dict[str, Recipe] = TRAIN | {"embedding": embedding.validate, "grpo": grpo.validate, "ppo": grpo.validate}
