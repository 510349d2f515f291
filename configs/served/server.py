"""An OpenEnv server with room for eight sessions: guess a digit. Usage: python server.py [PORT]"""

import random
import re
import sys

import uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app


class Guess(Action):
    text: str


class Hint(Observation):
    text: str


class GuessADigit(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed=None, **_):
        self.secret, self.guesses = random.Random(seed).randint(1, 9), 0
        return Hint(text="Guess my digit, from 1 to 9.")

    def step(self, action, **_):
        self.guesses += 1
        if not (digit := re.search("[1-9]", action.text)):
            return Hint(text="That is no digit.", reward=-0.1)
        if int(digit[0]) == self.secret:
            return Hint(text="Right.", reward=1.0, done=True)
        return Hint(text="Higher." if int(digit[0]) < self.secret else "Lower.", reward=0.0)

    @property
    def state(self):
        return State(step_count=self.guesses)


if __name__ == "__main__":
    app = create_fastapi_app(GuessADigit, Guess, Hint, max_concurrent_envs=8)
    uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]) if sys.argv[1:] else 8000, log_level="warning")
