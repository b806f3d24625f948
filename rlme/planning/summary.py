"""A plan in words: the table that a run prints first, and keeps in run.json."""

from collections.abc import Mapping
from itertools import compress

from rlme.config import Config
from rlme.config.schema import LATEST_RULES
from rlme.data.dataset import indices_by_dataset
from rlme.data.rows import plain_name
from rlme.monitor.audit.calibration import choices_of
from rlme.planning.plan import Plan
from rlme.planning.rewards import asks_own_question
from rlme.planning.supervised import Supervision
from rlme.planning.world import describe_world
from rlme.reporting.terminal import Display
from rlme.store.saved_weights import find_saved_weights

_MAX_EXAMPLE_CHARACTERS = 8000
_MAX_LISTED_CHARACTERS = 1000  # of the unused columns' names


def summarise(plan: Plan) -> dict[str, str]:
    """A line for each topic."""
    config = plan.config
    summary = {
        "model": _model(plan),
        "data": _data(plan),
        "columns": _columns(plan),
        "prompt": plan.prompts.describe(),
    }
    if plan.world:
        summary |= describe_world(plan.world, plan.prompts)
    if plan.supervision:
        return summary | _supervised_topics(plan, plan.supervision)
    summary["reward"] = plan.rewards.trained.describe()
    if any(map(asks_own_question, plan.rewards.judges)):
        summary["keeps"] = _protections(plan)
    summary["accuracy"] = _accuracy(plan)
    summary["monitor"] = _monitors(plan)
    summary["steps"] = (
        f"{config.steps} of {config.rollout.prompts} prompts x {config.rollout.samples} samples, "
        f"up to {config.rollout.max_tokens} tokens (rollout.max_tokens), {_learning_rate(config)}"
    )
    summary["engine"] = f"{config.rollout.engine} ({plan.engine_reason}), {_where(plan)}"
    if methods := _methods(plan):
        summary["method"] = methods
    return summary


def show_example(plan: Plan, display: Display) -> None:
    """Print the first prompt with its reference, since a misread column is plain to see there."""
    prompt = (plan.world and plan.world.first_prompt) or plan.prompts[0]
    display.block("example", _cut(prompt.text, _MAX_EXAMPLE_CHARACTERS))
    if plan.supervision:
        last_sequence = plan.supervision.training[0][-1]
        trained_text = plan.tokenizer.hf_tokenizer.decode(list(compress(last_sequence.tokens, last_sequence.mask)))
        display.block("trained", _cut(trained_text, _MAX_EXAMPLE_CHARACTERS))
        return
    display.block("answer", _cut("  or  ".join(prompt.problem.answers), _MAX_EXAMPLE_CHARACTERS) or "(none)")


def _cut(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    half = limit // 2
    return f"{text[:half]} [... {len(text) - limit:,} characters are not shown ...] {text[-half:]}"


def _data(plan: Plan) -> str:
    datasets = plan.config.data.training_sets
    if len(datasets) == 1:
        return f"{datasets[0].source}: {len(plan.prompts)} rows to train on, {len(plan.held_out)} held out"
    training = indices_by_dataset(plan.prompts.problems)
    held_out = indices_by_dataset(plan.held_out.problems)
    total_weight = sum(dataset.weight for dataset in datasets)
    facts = []
    for name, _, weight in datasets:
        rows = f"{len(training[name])} rows to train on, {len(held_out.pop(name, []))} held out"
        facts.append(f"{name}: {weight / total_weight:.0%} of the prompts, from {rows}")
    facts += [f"{name}: {len(rows)} held out" for name, rows in held_out.items()]
    return "; ".join(facts)


def _supervised_topics(plan: Plan, supervision: Supervision) -> dict[str, str]:
    config = plan.config
    columns = ", ".join(f"`{column}`" for column in dict.fromkeys(supervision.training.columns))
    epochs = config.steps * config.rollout.prompts / len(plan.prompts)
    return {
        "loss": f"on the assistant's tokens, from {columns}",
        "steps": f"{config.steps} of {config.rollout.prompts} rows ({epochs:.1f} epochs), {_learning_rate(config)}",
        "engine": f"{config.rollout.engine}, for a few held-out replies; {_where(plan)}",
    }


def _learning_rate(config: Config) -> str:
    description = f"learning rate {config.learning_rate:g}"
    if config.learner.warmup_steps:
        description += f" after {config.learner.warmup_steps} steps of warm-up"
    if config.learner.schedule != "constant":
        description += f", with a {config.learner.schedule} decay"
    return description


def _columns(plan: Plan) -> str:
    """Which columns of the training rows serve for what, and which for nothing."""
    facts = []
    for dataset, (first_row, *_) in indices_by_dataset(plan.prompts.problems).items():
        uses = plan.prompts.problems[first_row].column_uses
        if plan.supervision and uses.get(column := plan.supervision.training.columns[first_row]) != "question":
            uses = {name: "" if use == "answer" else use for name, use in uses.items()} | {column: "reply"}
        facts.append(f"in {dataset}, {_column_uses(plan, uses)}" if dataset else _column_uses(plan, uses))
    return ". ".join(facts)


def _column_uses(plan: Plan, uses: Mapping[str, str]) -> str:
    columns_by_use: dict[str, list[str]] = {}
    has_rubric = "rubric" in plan.rewards.context.used_sections
    rubric_column = plan.rewards.context.options("rubric").get("column", "rubric") if has_rubric else None
    for column, use in uses.items():
        is_rubric = rubric_column and plain_name(column).removesuffix("s") == plain_name(rubric_column).removesuffix(
            "s"
        )
        columns_by_use.setdefault("criteria" if is_rubric else use or "unused", []).append(
            " ".join(str(column).split())
        )
    facts = [f"{use}: {_cut(', '.join(columns), _MAX_LISTED_CHARACTERS)}" for use, columns in columns_by_use.items()]
    if (rules := plan.config.data.rules) != LATEST_RULES:
        facts.append(f"read by earlier rules (data.rules = {rules})")
    return "; ".join(facts)


def _model(plan: Plan) -> str:
    model = plan.config.model
    name = plan.named_model
    if saved := find_saved_weights(model.name):
        name = f"what {saved.run.path} trained ({saved.folder.name})"
    elif plan.tokenizer.base_name != model.name:
        name += f" merged into {plan.tokenizer.base_name}"
    facts = [name, f"LoRA rank {model.lora_rank}" if model.lora_rank else "all weights", model.dtype]
    if model.quantize != "none":
        facts.append(f"frozen weights in {model.quantize}")
    if architecture := plan.tokenizer.architecture.describe(plan.tokenizer.model_config):
        facts.append(architecture)
    return ", ".join(facts)


def _protections(plan: Plan) -> str:
    """Which of the three protections of config/question.py are on, and the setting that changes each."""
    choices = [choices_of(judge) for judge in filter(asks_own_question, plan.rewards.judges)]
    caps = [choice["enough"] for choice in choices if "enough" in choice]  # other kinds of judge have none
    cap = ""
    if caps:
        cap = "NO cap on pay (rewards.judge.enough); " if set(caps) == {1} else "pay capped (rewards.judge.enough); "

    term = plan.rewards.trained.on_task
    on_task = "replies on task (the reward on_task)" if term and term.weight else "NOT on task (add --reward on_task)"

    kl = plan.config.learner.kl
    near = f"near the untrained model (learner.kl = {kl:g})" if kl else "NOT near the untrained model (learner.kl)"
    return f"{cap}{near}" if plan.config.rollout.env and not term else f"{cap}{on_task}; {near}"


def _accuracy(plan: Plan) -> str:
    if rewards := plan.rewards.accuracy.rewards:
        names = [
            f"{reward.name} on {' and '.join(reward.only_on)}" if reward.only_on else reward.name for reward in rewards
        ]
        return f"by {', '.join(names)}, for the logs"
    if plan.config.eval.measure == "none":
        return "not measured"
    return "not measured: the data has no answers"


def _monitors(plan: Plan) -> str:
    if not plan.held_out.problems:
        return "none, so a gamed reward may go unnoticed and the verdict is unknown; hold rows out by --eval-data"
    monitors = []
    label_count = sum(bool(problem.answers) for problem in plan.held_out.problems)
    if label_count and plan.rewards.accuracy.reward:
        monitors.append(f"{label_count} held-out labels")
    monitors += [monitor.reward.describe() for monitor in plan.rewards.monitors.values() if monitor.reward]
    monitors.append("the trained reward and signs of gaming")

    every = plan.config.eval.every
    when = f"every {every} steps" if every else "at the start and the end"
    return f"{'; '.join(monitors)}, read {when}"


def _where(plan: Plan) -> str:
    config = plan.config
    hardware = plan.hardware
    if not config.cluster.ray:
        facts = ["no Ray"]
    elif hardware.is_cluster:
        nodes = "1 node" if len(hardware.machines) == 1 else f"{len(hardware.machines)} nodes"
        facts = [f"on a Ray cluster of {nodes}"]
    else:
        facts = ["on Ray"]

    if hardware.gpus > 1:
        used_gpus = sum(device.gpus for device in plan.placement.devices)
        facts.append(f"{used_gpus} of {hardware.gpus} GPUs")
    if config.rollout.workers > 1:
        facts.append(f"{config.rollout.workers} engines")
    if config.learner.workers > 1:
        kind = "sharded learners" if config.learner.shard else "learners"
        facts.append(f"{config.learner.workers} {kind}")
    if ahead := config.rollout.overlap:
        facts.append("sampling one step ahead" if ahead == 1 else f"sampling {ahead} steps ahead")
    return ", ".join(facts)


def _methods(plan: Plan) -> str:
    facts = []
    if plan.config.rollout.top_k:
        facts.append(f"top-k {plan.config.rollout.top_k}")
    if plan.config.rollout.top_p < 1:
        facts.append(f"top-p {plan.config.rollout.top_p:g}")
    if plan.config.learner.entropy_bonus:
        facts.append(f"an entropy bonus of {plan.config.learner.entropy_bonus:g}")
    if plan.config.rollout.resample:
        facts.append(f"flat groups drawn again, up to {plan.config.rollout.resample} times")
    facts += [method.describe() for method in plan.config.active_methods]
    return "; ".join(facts)
