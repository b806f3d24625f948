"""What the logs say about episodes with tools or an environment, and how a logged one is shown."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, get_args

from rlme.core import Message, Sample
from rlme.core.messages import Fault, write_transcript
from rlme.core.text import one_line
from rlme.data.conversations import read_conversation

FAULTS: tuple[Fault, ...] = get_args(Fault)
_BRIEF = 80  # characters

Line = Mapping[str, Any]  # of rollouts.jsonl or eval_rollouts.jsonl


def episode_fields(sample: Sample) -> dict[str, Any]:
    """What a line has beyond the fields of a single reply."""
    interaction = sample._interaction
    if not interaction:
        return {}
    fields: dict[str, Any] = {
        "turns": interaction.reply_count,
        "tool_calls": interaction.call_count,
        "length_chars": len(sample.written),
        "faults": list(interaction.faults),
    }
    if len(interaction.turns) > 1 or interaction.turns[0].tool_calls:
        fields["messages"] = [*sample.messages[: -len(interaction.turns)], *map(Message.to_dict, interaction.turns)]
    if interaction.environment is not None:
        fields["env"] = type(interaction.environment).__name__
    if interaction.failure:
        fields["env_failure"] = interaction.failure
    return fields


def episode_metrics(samples: Sequence[Sample]) -> dict[str, Any]:
    """Means for an episode, and counts of what went wrong."""
    interactions = [sample._interaction for sample in samples if sample._interaction]
    if not interactions:
        return {}
    faults = [fault for interaction in interactions for fault in interaction.faults]
    return {
        "turns": fmean(interaction.reply_count for interaction in interactions),
        "tool_calls": fmean(interaction.call_count for interaction in interactions),
        **{f"faults/{fault}": faults.count(fault) for fault in FAULTS},
        "env_failures": sum(bool(interaction.failure) for interaction in interactions),
    }


def turns_of(line: Line) -> list[Message]:
    """All that followed the prompt."""
    messages = read_conversation("A logged episode", line.get("messages"))
    if not messages:
        return [Message("assistant", line["text"])]
    replies = [index for index, message in enumerate(messages) if message.role == "assistant"]
    return messages[replies[-line["turns"]] :]


def shown_text(line: Line, *, brief: bool = False) -> str:
    """A reply, or an episode's transcript, for a person to read. A `brief` one has only the start of each result."""
    if "messages" not in line:
        return line["text"]
    turns = turns_of(line)
    if brief:
        turns = [
            turn._replace(content=one_line(turn.content, _BRIEF)) if turn.role == "tool" else turn for turn in turns
        ]
    return write_transcript(map(Message.to_dict, turns))


def shown_sample(sample: Sample) -> str:
    return shown_text({"text": sample.text, **episode_fields(sample)}, brief=True)


def length_of(line: Line) -> int:
    """The characters that the policy wrote."""
    return line.get("length_chars", len(line["text"]))
