"""For tests of episodes: real chat templates on a tiny tokenizer, and a policy that follows a script."""

import json
import re
from contextlib import contextmanager
from importlib.metadata import distribution
from pathlib import Path

from helpers import config_for
from tiny import make_tokenizer

from rlme.core import Completion, Problem, Progress
from rlme.data.prompts import Prompts
from rlme.data.tokenizer import Tokenizer
from rlme.planning.python_arguments import from_python
from rlme.planning.world import open_world
from rlme.rollout.sampler import Sampler

TEMPLATES = Path(distribution("trl").locate_file("trl/chat_templates"))
TEMPLATE_NAMES = [path.stem for path in sorted(TEMPLATES.glob("*.jinja")) if not path.stem.endswith("_training")]
CONTROL_TOKEN = re.compile(r"<\|\w+\|?>|<\w+\|>|<(?:start|end)_of_turn>|\[/?(?:INST|THINK)\]")


def save_template(path, name):
    """A folder with that template and its control tokens, and no weights."""
    tokenizer = make_tokenizer(bos=True)
    tokenizer.chat_template = (TEMPLATES / f"{name}.jinja").read_text(encoding="utf-8")
    tokenizer.add_tokens(sorted(set(CONTROL_TOKEN.findall(tokenizer.chat_template))), special_tokens=True)
    tokenizer.add_special_tokens({"eos_token": "</s>"})
    tokenizer.save_pretrained(path)
    (path / "config.json").write_text('{"model_type": "llama", "eos_token_id": 1, "max_position_embeddings": 9999}')
    return str(path)


def add(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a + b


def call(name, **arguments):
    """In the plain format, and in Qwen3's."""
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


class ScriptedEngine:
    """Episode i writes `scripts[i][turn]`, and the last of those from then on. It keeps what it was given."""

    def __init__(self, tokenizer, scripts, ending):
        self.tokenizer, self.scripts, self.ending = tokenizer, scripts, ending
        self.seen = {}  # each episode's turns

    def advance(self, turns, live, sampling, seconds):
        finished = {}
        for number, turn in turns.items():
            self.seen.setdefault(number, []).append(turn)
            script = self.scripts[list(self.seen).index(number) % len(self.scripts)]
            text = script[min(len(self.seen[number]), len(script)) - 1]
            whole = text if isinstance(text, tuple) else self.tokenizer.encode(text + self.ending)
            tokens = whole[: turn.max_tokens]
            finished[number] = Completion(tokens, (-1.0,) * len(tokens), "stop" if tokens == whole else "length")
        return Progress(finished, [])


@contextmanager
def scripted_sampler(model, scripts, settings=None, *, problems=None, ending="<|end|>", warnings=None, **world):
    """Gives the sampler and its prompts."""
    flags, objects = from_python(settings={"rollout.max_tokens": 200} | (settings or {}), **world)
    config = config_for(model, flags.values)
    tokenizer = Tokenizer(model)
    problems = problems or [Problem(question="How many?")]
    with open_world(config, objects, tokenizer, problems[0], ([] if warnings is None else warnings).append) as world:
        engine = ScriptedEngine(tokenizer, scripts, ending)
        prompts = Prompts(problems, config, tokenizer, tools=world.schemas)
        yield Sampler(config, tokenizer, engine, world, tokenizer.context_length), prompts


def play_scripts(model, scripts, settings=None, **arguments):
    """An episode for each script, all in one group."""
    with scripted_sampler(model, scripts, settings, **arguments) as (sampler, prompts):
        return sampler.generate([prompts[0]], [range(len(scripts))])[0]
