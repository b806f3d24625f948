"""For a dry run: the most requests and tokens that the run would send to endpoints."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from rlme.core import Problem, make_sample
from rlme.data.dataset import sample_in_order
from rlme.monitor.audit.calibration import open_choices
from rlme.monitor.audit.probes import MOST_PROBES
from rlme.planning.plan import Plan
from rlme.scoring.checked import CheckedReward
from rlme.scoring.endpoint import Endpoint
from rlme.scoring.ledger import CHARACTERS_PER_TOKEN

_ROWS_READ = 32
_TOKENS_AROUND_A_PROMPT = 40  # the chat template, and the instruction to a judge that writes


def describe_requests(plan: Plan) -> str:
    """It is empty for a run with no endpoint."""
    context = plan.rewards.context
    if not context.ledger.totals:
        return ""
    totals: dict[str, float] = defaultdict(float)
    for judge in context.endpoint_askers:
        for count, problems, size in _groups_scored_by(judge, plan):
            rows = sample_in_order(list(problems), _ROWS_READ, seed=0)
            for problem in rows:
                for name, cost in _cost_of_group(judge, problem, size, plan.config.episode_tokens).items():
                    totals[name] += count * cost / len(rows)

    text = (
        f"Endpoints: at most about {totals['requests']:,.0f} requests, {totals['in']:,.0f} tokens in and "
        f"{totals['out']:,.0f} out, before retries. That takes every reply to be new and of full length, "
        f"and a token to be {CHARACTERS_PER_TOKEN} characters."
    )
    judging = plan.config.judging
    if not judging.request_limit and not judging.token_limit:
        return f"{text} To cap it, set judging.request_limit or judging.token_limit."
    for setting, needed in (("request_limit", totals["requests"]), ("token_limit", totals["in"] + totals["out"])):
        if 0 < getattr(judging, setting) < needed:
            text += f" judging.{setting} may stop the run early."
    return text


def _groups_scored_by(judge: CheckedReward, plan: Plan) -> Iterator[tuple[int, Sequence[Problem], int]]:
    """For each use of the judge: how many groups it scores, from which rows, and of how many replies."""
    config = plan.config
    rollout = config.rollout
    problems = plan.prompts.problems
    audited = min(config.audit.quick_prompts, len(problems))
    if judge in plan.rewards.judges:
        yield config.steps * rollout.prompts * (1 + rollout.resample), problems, rollout.samples
        yield audited, problems, rollout.samples + MOST_PROBES
        yield len(plan.pairs), [pair.problem for pair in plan.pairs], 2
    if "shows_problem" in open_choices(judge):  # the audit tries the other view too
        yield audited, problems, rollout.samples + 1
        yield len(plan.pairs), [pair.problem for pair in plan.pairs], 2

    periodic = (config.steps - 1) // config.eval.every if config.eval.every else 0
    yield (periodic + 2) * len(plan.held_out), plan.held_out.problems, 1 + judge.compares_replies


def _cost_of_group(judge: CheckedReward, problem: Problem, size: int, reply_tokens: int) -> Counter[str]:
    sample = replace(make_sample(problem, ""), text="x" * CHARACTERS_PER_TOKEN * reply_tokens)
    if not judge.panel_judge:  # a user's own reward, which is taken to ask once about each reply
        tokens = len(sample.context + sample.question + sample.text) // CHARACTERS_PER_TOKEN
        return Counter({"requests": size, "in": size * tokens, "out": size})

    queries = judge.panel_judge.queries([sample] * size)
    panel = judge.panel_judge.panel
    cost: Counter[str] = Counter()
    for model, reader in zip(panel.models, panel.readers, strict=True):
        if isinstance(model, Endpoint):
            cost["requests"] += len(queries)
            cost["in"] += sum(len(query.prompt) for query in queries) // CHARACTERS_PER_TOKEN
            cost["in"] += len(queries) * _TOKENS_AROUND_A_PROMPT
            cost["out"] += len(queries) * model.most_output_tokens(reader.max_tokens or 1)
    return cost
