"""The flags that several commands share, and the setting that each one stands for."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from rlme.core.names import SETTING_OF_FLAG

if TYPE_CHECKING:
    from rlme.config import Flags

Recipe = Annotated[str | None, Option(metavar="NAME|FILE", help="The method, such as rlvr, rlme or rlme_concise.")]
Setup = Annotated[str | None, Option(metavar="NAME|FILE", help="Model, data and sizes. Without --model it is small.")]
Reward = Annotated[
    list[str] | None,
    Option(
        metavar="NAME[=WEIGHT]",
        help="A name such as verifiable, judge, rubric or code; module:object; or file.py:object. Repeatable.",
    ),
]
Model = Annotated[
    str | None, Option(metavar="NAME|DIR", help="The model to train; also an earlier run, or a PEFT adapter.")
]
Judge = Annotated[
    list[str] | None,
    Option(metavar="NAME|DIR", help="The judge's model: also self (frozen), live or MODEL@URL. Repeat to average."),
]
Question = Annotated[
    list[str] | None,
    Option(metavar="TEXT", help="A yes/no question for the judge, who then sees the whole reply. Repeat to add."),
]
Rubric = Annotated[
    str | None, Option(metavar="FILE", help="Criteria for the judge to check: one a line, or TOML with weights.")
]
Data = Annotated[
    list[str] | None,
    Option(
        metavar="FILE[=WEIGHT]",
        help="JSONL, JSON, CSV, TSV, xlsx, Parquet, txt, a dataset or a hub name. Repeat to mix.",
    ),
]
EvalData = Annotated[
    list[str] | None, Option(metavar="FILE|NAME", help="Held-out rows; else a split of --data. Repeatable.")
]
Tools = Annotated[
    list[str] | None, Option("--tool", metavar="FILE.py:FUNCTION", help="A function for the model to call. Repeatable.")
]
Env = Annotated[
    str | None, Option(metavar="FILE.py:CLASS", help="An environment: an rlme.Environment, or a class for TRL.")
]
Pairs = Annotated[
    str | None, Option(metavar="FILE", help="Better and worse replies: prompt, chosen and rejected, or as in LLMBar.")
]
Seed = Annotated[int | None, Option(help="Seed of the order, the samples and the adapters.")]
Engine = Annotated[str | None, Option(metavar="auto|vllm|transformers", help="What samples the replies.")]
Address = Annotated[str | None, Option(metavar="HOST:PORT|auto", help="A Ray cluster to join, from one of its nodes.")]
NoRay = Annotated[bool, Option("--no-ray", help="Run the same loop without Ray.")]
Out = Annotated[Path | None, Option(metavar="DIR", help="The run folder; else a new one under runs/.")]
Resume = Annotated[Path | None, Option(metavar="RUN", help="Go on from this run's last checkpoint.")]
DryRun = Annotated[bool, Option("--dry-run", help="Print the plan and its memory; load no weights.")]
Best = Annotated[bool, Option("--best", help="The weights with the best held-out reading.")]
Steps = Annotated[int | None, Option(help="Rounds of sampling and updating.")]
Workers = Annotated[int | None, Option(help="Engines that share the prompts.")]
Learners = Annotated[int | None, Option(help="Learners that share a step's samples.")]
LogTo = Annotated[
    list[str] | None,
    Option(metavar="NAME", help="Also send the metrics to tensorboard, wandb or file.py:function. Repeatable."),
]
Monitor = Annotated[
    list[str] | None, Option(metavar="NAME", help="A reward to read on the held-out replies and never train on.")
]
MonitorJudge = Annotated[str | None, Option(metavar="NAME|DIR", help="A second judge, as a monitor.")]
Target = Annotated[float, Option(min=0, max=1, help="The held-out accuracy that steps are counted to.")]
Runs = Annotated[list[Path], Argument(metavar="RUN...", help="Run folders, or folders of runs.")]
Keys = Annotated[
    list[str] | None,
    Option("--key", metavar="KEY", help="A logged figure to draw, such as entropy or eval/accuracy. Repeatable."),
]
Smooth = Annotated[int, Option(min=1, metavar="STEPS", help="Draw training figures as a mean over so many steps.")]
Set = Annotated[list[str] | None, Option("--set", metavar="SECTION.KEY=VALUE", help="Any setting. Repeatable.")]


def to_flags(
    recipe: str | None, setup: str | None, assignments: list[str] | None, *, no_ray: bool = False, **arguments: Any
) -> "Flags":
    """Gather a command's arguments under their settings' keys. None stands for a flag that was not given."""
    from rlme.config import Flags

    values: dict[str, Any] = {"cluster.ray": False if no_ray else None}
    for flag, value in arguments.items():
        is_given_once = isinstance(value, list) and len(value) == 1
        values[SETTING_OF_FLAG.get(flag, flag)] = value[0] if is_given_once else value
    return Flags(recipe=recipe, setup=setup, values=values, assignments=assignments or ())
