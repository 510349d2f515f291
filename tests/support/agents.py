"""Agents, environments and rewards for the tests."""

import asyncio
import json
import os
import time
import urllib.error
import urllib.request
from pathlib import Path


def compacting(base_url, api_key, model, prompt):
    """It continues, compacts its history, continues that, and asks a sub-agent; at temperatures of its own."""
    from openai import OpenAI

    client, said = OpenAI(base_url=base_url, api_key=api_key), []

    def ask(messages, **options):
        said.append(client.chat.completions.create(model=model, messages=messages, max_tokens=9, **options))
        return said[-1].choices[0].message

    history = [{"role": "system", "content": "Be brief, and be right."}, *prompt]
    first = [*history, ask(history, temperature=0), {"role": "user", "content": "go on"}]
    second = ask(first, temperature=1.9)
    short = [*history[:1], {"role": "user", "content": f"so far: {second.content[:3]}"}]
    ask([*short, ask(short), {"role": "user", "content": "more"}])
    ask([*first[:-1], {"role": "user", "content": "go back"}])
    if len(second.content) % 2:
        ask([{"role": "user", "content": "a sub-agent's task"}], n=2)
    return sum(reply.usage.completion_tokens for reply in said) % 7 / 7


def post(base_url, api_key, body, path="/chat/completions"):
    """The status and the JSON of the answer."""
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    request = urllib.request.Request(base_url + path, data, {"Authorization": f"Bearer {api_key}"})
    try:
        with urllib.request.urlopen(request, timeout=100) as answer:
            return answer.status, json.load(answer)
    except urllib.error.HTTPError as error:
        return error.code, json.load(error)


def unreliable(base_url, api_key, prompt):
    """The prompt says what goes wrong, after one call."""
    how = prompt[-1]["content"]
    if how != "silent":
        assert post(base_url, api_key, {"messages": prompt, "max_tokens": 5})[0] == 200
    time.sleep(600 if how == "hang" else 0.3)
    if how == "crash":
        os._exit(3)
    return {"fine": 1.0, "silent": 1.0}[how]


async def waiting(base_url, api_key, prompt):
    await asyncio.to_thread(post, base_url, api_key, {"messages": prompt, "max_tokens": 2})
    await asyncio.sleep(1)


class Tally:
    """As TRL's environments are: its methods are its tools."""

    def reset(self, **_):
        self.total = 0

    def add(self, a: int) -> int:
        """Add to the total.

        Args:
            a: How much.
        """
        self.total += a
        return self.total

    def get_reward(self):
        return self.total / 10


class Echo:
    def reset(self):
        self.total = -1
        return self.greeting()

    def greeting(self):
        """A helper, which a class with `step` does not offer as a tool."""
        return "hello"

    def step(self, action):
        return None, len(action), True

    async def act(self, how: str):
        """Do it."""
        return how


def totals(environments):
    return [environment.total for environment in environments]


class Sleeper:
    """It notes how many instances are live, in the folder that the row names."""

    async def reset(self, folder, seconds, prompt):
        if prompt[-1]["content"] == "broken":
            raise ConnectionError("no session")
        self._file, self._seconds = Path(folder, f"live-{os.getpid()}-{id(self)}"), seconds
        self._file.touch()

    async def step(self, action):
        live = len(list(self._file.parent.glob("live-*")))
        await asyncio.sleep(self._seconds)
        return None, live, True

    async def close(self):
        self._file.unlink()


class Meeting:
    """No episode ends before all have reached `step`."""

    async def reset(self, folder, count):
        self._folder, self._count = Path(folder), count

    async def step(self, action):
        with (self._folder / "arrived").open("a") as file:
            file.write(".")
        while (self._folder / "arrived").stat().st_size < self._count:
            await asyncio.sleep(0.2)
        return None, 1, True


def ask_judge(judge, completions):
    from openai import OpenAI

    client = OpenAI(base_url=judge.base_url, api_key=judge.api_key)
    chats = ([{"role": "user", "content": each[-1]["content"]}] for each in completions)
    replies = [client.chat.completions.create(model=judge.model, messages=chat, temperature=0) for chat in chats]
    return [sum(map(ord, reply.choices[0].message.content)) for reply in replies]
