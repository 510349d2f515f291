"""The environments of the benchmarks. They wait, as for a server, and take no CPU time."""

import asyncio
import random

MOST_TURNS, MOST_SECONDS = 8, 30


class HeavyTails:
    """Turns follow a Pareto law of index 1.5. Delays are log-normal, with a median of 1 s and a sigma of 1.2."""

    def reset(self, number: int) -> None:
        self._random = random.Random(number)
        self._turns = min(MOST_TURNS, int(self._random.paretovariate(1.5)))

    async def step(self, action: str) -> tuple[str | None, float, bool]:
        await asyncio.sleep(min(MOST_SECONDS, self._random.lognormvariate(0, 1.2)))
        self._turns -= 1
        return "One more word." if self._turns else None, 0.0, not self._turns


class OneSecond:
    async def reset(self) -> None:
        pass

    async def step(self, action: str) -> tuple[None, float, bool]:
        await asyncio.sleep(1)
        return None, len(action), True
