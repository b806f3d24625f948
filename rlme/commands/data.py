"""`rlme data`: shows the exact prompt and the answer that training would take from each row."""

from collections.abc import Iterator
from typing import Any

from rlme.config import Flags, resolve
from rlme.data.dataset import load_problems
from rlme.data.prompts import Prompts
from rlme.data.reference_checks import warn_of_doubtful_rows
from rlme.data.tokenizer import Tokenizer
from rlme.planning.checks import announce_code
from rlme.planning.launch import with_builtin_model
from rlme.planning.python_arguments import PythonObjects
from rlme.planning.world import open_world, schemas_of
from rlme.reporting.terminal import Display


def show_data(source: str, flags: Flags) -> Iterator[dict[str, Any]]:
    config = with_builtin_model(resolve(flags))
    warn = Display(stderr=True).warn
    problems = load_problems(source, config, warn)
    tokenizer = Tokenizer(config.model.name, config.model.trust_remote_code)
    if config.is_interactive:
        announce_code(config, Display(stderr=True).say)
    with open_world(config, PythonObjects(), tokenizer, problems[0], warn) as world:
        prompts = Prompts(problems, config, tokenizer, tools=schemas_of(world))
    warn_of_doubtful_rows([prompts], warn)
    for prompt in prompts:
        answers = prompt.problem.answers
        yield {"prompt": prompt.text, "answer": answers[0] if answers else None}
