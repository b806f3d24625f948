"""Post-train a language model from a question in plain words instead of labels.

    run = rlme.train(data="messages.csv", question="Does the response apologize to the customer?")
    print(run.verdict["outcome"])

docs/interface.md lists what is public, and docs/architecture.md is the way into the code.
"""

from typing import TYPE_CHECKING, Any

from rlme.answers import final_answer, reference_answer
from rlme.core import Classifier, Context, Environment, Group, LanguageModel, RlmeError, Sample, Score, UserError
from rlme.core.system import refuse_windows as _refuse_windows
from rlme.reward import Reward

if TYPE_CHECKING:
    from rlme.api import audit, compare, evaluate, export, report, score, sft, train
    from rlme.commands.for_trl import for_trl
    from rlme.run import Run

__all__ = [
    "Classifier",
    "Context",
    "Environment",
    "Group",
    "LanguageModel",
    "Reward",
    "RlmeError",
    "Run",
    "Sample",
    "Score",
    "UserError",
    "audit",
    "compare",
    "evaluate",
    "export",
    "final_answer",
    "for_trl",
    "reference_answer",
    "report",
    "score",
    "sft",
    "train",
]

# These are imported at their first use, so that `import rlme` stays quick.
_LAZY_MODULES = {
    **dict.fromkeys(["audit", "compare", "evaluate", "export", "report", "score", "sft", "train"], "rlme.api"),
    "for_trl": "rlme.commands.for_trl",
    "Run": "rlme.run",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module 'rlme' has no attribute {name!r}")
    from importlib import import_module

    if name != "Run":  # a run folder can be read anywhere
        _refuse_windows()
    return getattr(import_module(_LAZY_MODULES[name]), name)


def __dir__() -> list[str]:
    """So that a notebook completes the names that are not imported yet."""
    return sorted({*globals(), *__all__})
