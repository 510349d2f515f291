"""How long 512 episodes take that each wait for one second. A tiny model samples two tokens for each."""

import tempfile
from pathlib import Path

from lag import CASE, logged_rows

from tests.support import tiny

EPISODES, STEPS = 512, 3


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        settings = {
            "model": str(tiny.save_model(folder / "model")),
            "environment": f"{Path(__file__).resolve().with_name('episodes.py')}:OneSecond",
            "global_batch_size": EPISODES,
            "num_generations": 8,
            "max_completion_length": 2,
            "train_iters": STEPS,
        }
        rows = logged_rows(folder, CASE | settings, ({"prompt": str(number)} for number in range(EPISODES)))
    seconds = ", ".join(f"{row['step_time'] - row['time/train']:.1f}" for row in rows)
    print(
        f"{EPISODES} episodes that each wait one second took {seconds} s in {STEPS} steps, all but the update counted."
    )


if __name__ == "__main__":
    main()
