"""An environment on Reasoning Gym, which makes up each episode's task and scores its answer."""

import reasoning_gym


class Sums:
    def reset(self, seed, terms):
        options = {"min_terms": terms, "max_terms": terms, "min_digits": 1, "max_digits": 1}
        self._tasks = reasoning_gym.create_dataset("chain_sum", size=1, seed=seed, **options)
        return self._tasks[0]["question"]

    def step(self, action):
        return None, self._tasks.score_answer(action.strip(), self._tasks[0]), True
