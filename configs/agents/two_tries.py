"""An agent on the `openai` client. It knows nothing of training."""

import re

from openai import AsyncOpenAI


async def two_tries(base_url, api_key, model, prompt, answer):
    """After a wrong reply it tries once more, for half the reward."""
    async with AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        messages = list(prompt)
        for reward in (1.0, 0.5):
            reply = await client.chat.completions.create(model=model, messages=messages, max_tokens=12)
            message = reply.choices[0].message
            if re.findall(r"-?\d+", message.content)[-1:] == [str(answer)]:
                return reward
            messages += [message, {"role": "user", "content": "No. Give only the number."}]
    return 0.0
