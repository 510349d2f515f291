"""Each episode is a session on an OpenEnv server."""

import os

from openenv.core import GenericEnvClient


class Session:
    async def reset(self, seed):
        self._client = GenericEnvClient(base_url=os.environ.get("OPENENV_URL", "http://127.0.0.1:8000"))
        result = await self._client.reset(seed=seed)
        return result.observation["text"]

    async def step(self, action):
        result = await self._client.step({"text": action})
        return result.observation["text"], result.reward, result.done

    async def close(self):
        await self._client.close()
