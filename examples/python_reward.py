"""Add a rule of your own to a judge's opinion: python examples/python_reward.py"""

from pathlib import Path

from rlme.rewards import Judge

import rlme


def finishes(sample: rlme.Sample) -> float:
    """Pay for a reply that ends by itself, before the limit on tokens."""
    return float(not sample.truncated)


run = rlme.train(
    setup="laptop",
    data=Path(__file__).with_name("scenes.csv"),
    reward=[Judge("Does the response mention the sun?", enough=0.5), "on_task", (finishes, 0.5)],
    settings={"learner.kl": 0.1},
)
print("The share of replies that finish:", run.evals[-1]["reward/finishes"])
