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
    print("The judge is not fit, so the run's verdict cannot be `better`. Consider another question or judge.")

run = rlme.train(**job)
if run.verdict["outcome"] == "better":
    rlme.export(run, "gloomy-model")
