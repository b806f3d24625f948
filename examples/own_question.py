"""Train a model from a question, and export it only if it got better: python examples/own_question.py"""

from pathlib import Path

import rlme

HERE = Path(__file__).parent
job = {
    "setup": "laptop",
    "data": HERE / "scenes.csv",
    "question": "Does the response have a negative tone?",
    "pairs": HERE / "scene_pairs.csv",
}

if rlme.audit(**job)["fit"] is False:
    print("The audit found the judge not fit, so it may teach the wrong thing. Consider another question or judge.")

run = rlme.train(**job)
if run.verdict["outcome"] == "better":
    rlme.export(run, "gloomy-model")
