"""Steps per minute with and without `partial_rollouts`, on episodes with heavy tails of turns and of delays.

Run it with .venv/bin/python on an otherwise idle machine. Each of the two pools has one CPU core.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

from lag import CASE, TOPICS, logged_rows

MAX_LAG, PROMPTS, GENERATIONS = 3, 6, 2
EPISODES = {
    "environment": f"{Path(__file__).resolve().with_name('episodes.py')}:HeavyTails",
    "system": "Answer with one word.",
    "global_batch_size": PROMPTS * GENERATIONS,
    "num_generations": GENERATIONS,
    "max_completion_length": 96,
    "max_lag": MAX_LAG,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=12, help="of each run. All are timed, the first and last too.")
    steps = parser.parse_args().steps
    prompts = [
        {"prompt": f"Give a word about {TOPICS[number % len(TOPICS)]}.", "number": number}
        for number in range(steps * PROMPTS)
    ]
    print("| `partial_rollouts` | Steps a minute | Against none | Mean lag | Mean length: all steps, the first half |")
    print("|---" * 5 + "|")
    seconds = []
    for partial in (False, True):
        with tempfile.TemporaryDirectory() as folder:
            settings = CASE | EPISODES | {"partial_rollouts": partial, "train_iters": steps}
            rows = logged_rows(Path(folder), settings, prompts)
        seconds.append(statistics.fmean(row["step_time"] for row in rows))
        lag = statistics.fmean(row.get("mean_lag", row["lag"]) for row in rows)
        lengths = [row["completion_length"] for row in rows]
        means = f"{statistics.fmean(lengths):.1f}, {statistics.fmean(lengths[: steps // 2]):.1f}"
        cells = [
            str(partial).lower(),
            f"{60 / seconds[-1]:.1f}",
            f"{seconds[0] / seconds[-1]:.2f}x",
            f"{lag:.1f}",
            means,
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
