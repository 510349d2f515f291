"""One page per algorithm. Each is a generator that takes a run and its settings, and yields each step's metrics."""

from suite.client.driver import users_recipe
from suite.client.run import Recipe
from suite.config.config import Config
from suite.recipes import dpo, embedding, gkd, grpo, kto, ppo, reranker, rm, sft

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


def recipe_of(config: Config, *, training: bool) -> Recipe:
    if config.method.custom_recipe:
        return users_recipe
    return (TRAIN if training else VALIDATE)[config.algorithm.recipe]
