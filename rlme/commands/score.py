"""`rlme score`: shows what the rewards would pay for the replies in a file, without training."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any

from rlme.answers.reasoning import opens_reasoning
from rlme.config import Flags, resolve
from rlme.core import EpisodeScore, Group, Interaction, Problem, Sample, UserError, make_sample
from rlme.data.cells import cell_text
from rlme.data.columns import read_options_for, to_problems
from rlme.data.conversations import read_conversation
from rlme.data.pairs import Pair, read_pairs
from rlme.data.readers import Source, read_rows
from rlme.data.templates import TurnTemplate
from rlme.data.tokenizer import Tokenizer
from rlme.monitor.audit.audit_set import AuditSet
from rlme.monitor.audit.calibration import calibrate, open_choices
from rlme.planning.checks import announce_code, refuse_unused_judge
from rlme.planning.launch import load_judges
from rlme.planning.python_arguments import PythonObjects
from rlme.reporting.audit_text import choice_lines
from rlme.reporting.terminal import Display
from rlme.scoring.context import RewardContext, judging_length
from rlme.scoring.measures import start_accuracy
from rlme.scoring.weighted import WeightedRewards


def score(source: Source, flags: Flags, objects: PythonObjects) -> Iterator[dict[str, Any]]:
    """Yields a line for each row of the file, in its order."""
    config = resolve(flags, protect=False)
    display = Display(stderr=True)
    announce_code(config, display.say)
    rows = read_rows(source, read_options_for(config.data, display.warn, "train", "completion"))
    template = TurnTemplate(config.prompt.template)
    problems = to_problems(
        rows, config.data, display.warn, need_question=False, template=template, reserved=["completion"]
    )
    pairs_source = config.audit.pairs if objects.pairs is None else objects.pairs
    pairs = read_pairs(pairs_source, config.data, display.warn) if flags.values.get("audit.pairs") else []
    tokenizer = None  # most rewards need no tokens, so it is opened only for a --model
    if flags.values.get("model.name"):
        tokenizer = Tokenizer(config.model.name, config.model.trust_remote_code)

    samples = [_sample_of_row(problem, tokenizer) for problem in problems]
    index_groups = _group_by_prompt(samples)
    groups = []
    for indices in index_groups:
        groups.append([samples[index] for index in indices])

    longest_row = max(len(str(problem.row).encode()) for problem in problems)  # a token is a byte or more
    with closing(RewardContext(config, problems, display.warn, engine_length=judging_length(longest_row))) as context:
        rewards = WeightedRewards(context, objects.rewards or list(config.reward.items()), problems)
        context.check_all_options()
        refuse_unused_judge(flags, context)
        with load_judges(context):
            _calibrate_judges(context, groups, pairs, display)
            display.say(f"reward: {rewards.describe()}")
            group_scores = rewards.score(groups)

    scores: dict[int, EpisodeScore] = {}
    for indices, scores_of_group in zip(index_groups, group_scores, strict=True):
        scores.update(zip(indices, scores_of_group, strict=True))
    _report_failures(list(scores.values()), rewards, display)
    for index, sample in enumerate(samples):
        yield {"reward": scores[index].reward, "parts": scores[index].parts, "extracted": sample.extracted}


def _sample_of_row(problem: Problem, tokenizer: Tokenizer | None) -> Sample:
    columns = [name for name in problem.row if name.strip().lower() == "completion"]
    if not columns:
        raise UserError(f"{problem.source} has no `completion`. Put the reply to score in that column.")
    cell = problem.row[columns[0]]
    turns = read_conversation(problem.source, cell) or []
    text = turns[-1].content if turns else cell_text(problem.source, columns[0], cell)
    prompt = "\n".join(filter(None, (problem.context, problem.question)))
    return make_sample(
        problem,
        text,
        prompt=prompt,
        interaction=Interaction.of(turns) if turns[1:] or any(turn.tool_calls for turn in turns) else None,
        starts_in_reasoning=opens_reasoning(prompt, problem.opening),
        tokens=tokenizer.encode(text) if tokenizer else (),
        truncated=problem.row.get("finish_reason") == "length",
    )


def _group_by_prompt(samples: Sequence[Sample]) -> list[list[int]]:
    """Rows with one prompt form a group, as in training. Rows with no prompt go by their answers."""
    indices_by_prompt: dict[Any, list[int]] = {}
    for index, sample in enumerate(samples):
        indices_by_prompt.setdefault(sample.prompt or sample.answers, []).append(index)
    return list(indices_by_prompt.values())


def _calibrate_judges(context: RewardContext, groups: Sequence[Group], pairs: Sequence[Pair], display: Display) -> None:
    """Settle any `auto` options by the audit's own rule, with the file's replies in place of a model's."""
    if not any(map(open_choices, context.judges)):
        return
    # The audit sets an echo of the prompt against ordinary replies, which the file's own echoes are not.
    ordinary_groups = []
    for group in groups:
        ordinary = [sample for sample in group if sample.text.strip() != sample.question.strip()]
        if ordinary and ordinary[0].question:
            ordinary_groups.append(ordinary)
    ordinary_groups = ordinary_groups[: context.config.audit.quick_prompts]

    problems = [Problem(question="", answers=group[0].answers) for group in ordinary_groups]
    accuracies = start_accuracy(context, problems).score(ordinary_groups)
    audit_set = AuditSet(ordinary_groups, accuracies, pairs)
    for judge in context.judges:
        for line in choice_lines(calibrate(judge, audit_set)):
            display.say(f"judge: {line}")
    display.say("That was measured on this file. For what a run chose, pass --recipe RUN/config.toml.", "dim")


def _report_failures(scores: Sequence[EpisodeScore], rewards: WeightedRewards, display: Display) -> None:
    failures = sum(score.reward is None for score in scores)
    message = f"The reward failed on {failures} of {len(scores)} rows ({rewards.last_failure})."
    if failures == len(scores):
        raise UserError(f"{message} Mend the reward.")
    if failures:
        display.warn(message)
