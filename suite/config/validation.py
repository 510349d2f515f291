"""How the recipes that sample are validated."""

from typing import Annotated

from pydantic import Field

from suite.config.settings import Count, MayChange, OneOrMore, Settings


class ValidationSettings(Settings):
    eval_temperature: MayChange[Annotated[float, Field(ge=0)] | None] = None
    """The temperature of validation's samples. 0 takes the likeliest token. Unset: `temperature`."""
    eval_num_generations: MayChange[Count | None] = None  # Completions per validation prompt. Unset: `num_generations`.
    eval_pass_k: MayChange[OneOrMore[Count]] = ()
    """Further k for pass@k. It is always given for 1, 2, 4, ... and for the number of completions."""
    save_eval_samples: MayChange[bool] = True  # Writes each validation's samples to `validation/step-STEP.jsonl`.
