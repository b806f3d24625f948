"""A reward for Python code: it must pass the row's tests.

This file finds the code and the tests. sandbox.py confines them, and code_harness.py runs them in there.
"""

import ast
import os
import re
import sys
import textwrap
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Annotated

from pydantic import Field

from rlme import Context, Group, Reward, Sample, Score, UserError

from .cells import cell_under
from .sandbox import Job, Sandbox

_USUAL_COLUMNS = ("test", "tests", "test_list", "test_code", "unit_tests")
_SETUP_COLUMNS = ("test_setup_code", "test_imports")  # as MBPP has them
_FENCED = re.compile(
    r"^[ \t]*```[ \t]*(?P<language>\w*)[^\n]*\n(?P<code>.*?)(?:^[ \t]*```|\Z)", re.DOTALL | re.MULTILINE
)
_DEFINITION = re.compile(r"^(?:async def|def|class|import|from) ", re.MULTILINE)


@dataclass(eq=False, kw_only=True)
class Code(Reward):
    """Gives 1 to a reply whose Python code passes all of its row's tests, and 0 to any other.

        rlme.train(reward=Code(timeout=5), data="problems.jsonl")

    Args:
        column: The column with the tests, as Python code or a list of statements. By default `test` or the like.
        timeout: Seconds for one reply's tests.
        memory_mb: Memory for the reply's code.
        sandbox: False runs a model's code with your own rights, where it can read and delete your files.
    """

    column: str = ""
    timeout: Annotated[float, Field(gt=0, le=3600)] = 10
    memory_mb: Annotated[int, Field(ge=128, le=2**20)] = 1024
    sandbox: bool = True

    def start(self, context: Context) -> None:
        for source, problem in context.problems:
            self._tests_of(problem, source)
        self._sandbox = Sandbox(self.timeout, self.memory_mb, is_on=self.sandbox)
        if not self.sandbox:
            context.warn("The model's code runs with no sandbox, so it can use your files and your network.")

    def describe(self) -> str:
        return f"passes the row's tests within {self.timeout:g} s, {'in a' if self.sandbox else 'with NO'} sandbox"

    def score(self, groups: Sequence[Group]) -> list[list[Score]]:
        jobs = [[self._job_of(sample) for sample in group] for group in groups]
        distinct_jobs = list(dict.fromkeys(job for group in jobs for job in group))
        with ThreadPoolExecutor(_usable_cores()) as threads:
            scores = dict(zip(distinct_jobs, threads.map(self._sandbox.run, distinct_jobs), strict=True))
        return [[scores[job] for job in group] for group in jobs]

    def _job_of(self, sample: Sample) -> Job:
        entry_point = str(cell_under(sample.row, ["entry_point"]) or "").strip()
        # As in HumanEval, a prompt may be the start of the program: imports, helpers and the function's head.
        is_program = f"def {entry_point}(" in sample.question and not _syntax_error(sample.question)
        return Job(
            code=find_code(sample.reply),
            prelude=sample.question if is_program else "",
            tests=self._tests_of(sample, "A row"),
            entry_point=entry_point,
        )

    def _tests_of(self, sample: Sample, source: str) -> str:
        columns = [self.column] if self.column else _USUAL_COLUMNS
        tests = _statements(cell_under(sample.row, columns))
        if not tests:
            raise UserError(
                f"{source} has no tests under `{columns[0]}`. Put Python's `assert` statements there, or name their "
                "column with --set rewards.code.column=NAME."
            )
        program = "\n".join([*_statements(cell_under(sample.row, _SETUP_COLUMNS)), *tests])
        if error := _syntax_error(program):
            raise UserError(f"{source} has tests that are not Python ({error}). Mend them.")
        if not re.search(r"assert|raise", program):
            raise UserError(
                f"{source} has tests that assert nothing, so any code would pass. Write them with `assert`."
            )
        if need := _unmet_need(program):
            raise UserError(f"{source} has tests that {need}, which the sandbox lacks. Write them with plain `assert`.")
        if re.search(r"^def check\(", program, re.MULTILINE) and not re.search(r"^check\(", program, re.MULTILINE):
            entry_point = str(cell_under(sample.row, ["entry_point"]) or "").strip()
            if not entry_point:
                raise UserError(
                    f"{source} defines `check` and never calls it. Name the function to check under `entry_point`."
                )
            program += f"\ncheck({entry_point})"
        return program


def find_code(reply: str) -> str:
    """The reply's Python blocks that define something, or else its first. With no fence, all of it."""
    blocks = [
        block["code"]
        for block in _FENCED.finditer(reply)
        if block["language"].lower() in ("", "python", "py", "python3")
    ]
    definitions = [code for code in map(textwrap.dedent, blocks) if _DEFINITION.search(code)]
    if definitions:
        return "\n".join(definitions)
    is_only_closed = reply.count("```") == 1  # the prompt opened the block
    return blocks[0] if blocks and not is_only_closed else reply.partition("```")[0]


def _statements(cell: object) -> list[str]:
    if isinstance(cell, str) and cell.lstrip().startswith("["):  # a table holds a list as text
        with suppress(ValueError, SyntaxError):
            cell = ast.literal_eval(cell.strip())
    if cell is None:
        return []
    return [textwrap.dedent(str(entry)) for entry in (cell if isinstance(cell, list) else [cell])]


def _syntax_error(program: str) -> str:
    try:
        with warnings.catch_warnings(action="ignore"):  # such as of a backslash in a docstring
            ast.parse(program)
    except (SyntaxError, ValueError) as error:
        return str(error)
    return ""


@lru_cache(maxsize=256)  # a group's replies all have the same tests
def _unmet_need(program: str) -> str:
    """Tests that need more than the standard library would fail every reply."""
    with warnings.catch_warnings(action="ignore"):
        tree = ast.parse(program)
    used_names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    for node in tree.body:
        modules = []
        if isinstance(node, ast.Import):
            modules = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            modules = [node.module or "."]
        for module in modules:
            if module.partition(".")[0] not in (*sys.stdlib_module_names, "solution"):
                return f"import {module}"
        if not isinstance(node, ast.FunctionDef) or not node.name.startswith("test"):
            continue
        if node.name not in used_names and len(node.args.args) > len(node.args.defaults):
            return f"take the fixture {node.args.args[0].arg}"
    return ""


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
