"""An environment with state: a key is moved about, and the model must keep track of it."""

import random
import re

PLACES = ["box", "drawer", "bag", "garden", "kitchen", "car", "pocket", "cellar"]


class KeyGame:
    def reset(self, seed, first):
        second = random.Random(seed).choice([place for place in PLACES if place != first])
        self.questions = [
            (f"The key is in the {first}. Where is the key?", first),
            (f"I move the key to the {second}. Where is it now?", second),
            ("Where was it at first?", first),
        ]
        return self.questions[0][0]

    def step(self, action):
        """A right answer pays a third, or less if it takes over four words."""
        _, answer = self.questions.pop(0)
        words = re.findall(r"\w+", action.lower())
        is_right = set(words) & set(PLACES) == {answer}
        reward = is_right * min(1, 4 / max(1, len(words))) / 3
        return self.questions[0][0] if self.questions else None, reward, not self.questions
