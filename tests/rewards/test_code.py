"""The reward `code`, in the real sandbox."""

import gzip
import json
import shutil
import socket
import textwrap

import pytest
from rlme.rewards import Code

import rlme

needs_sandbox = pytest.mark.skipif(not shutil.which("bwrap"), reason="bubblewrap is not installed")
RIGHT = "def add(a, b):\n    return a + b\n"
WRONG = "def add(a, b):\n    return 0\n"
TEST = "assert add(1, 2) == 3\nassert abs(add(0.5, 2) - 2.5) < 1e-6"


def rewards(replies, test=TEST, options=None, **row):
    rows = [{"question": "Add.", "completion": reply, "test": test, **row} for reply in replies]
    return [line["reward"] for line in rlme.score(rows, reward=Code(**options or {}))]


def right_if(action):
    """A reply that is right only where the action raises no error."""
    return f"import os, socket, subprocess, threading\n{action}\n{RIGHT}"


@needs_sandbox
@pytest.mark.parametrize("count", [12, pytest.param(164, marks=pytest.mark.slow)])
def test_humanevals_solutions_pass_and_empty_bodies_fail(public_data, count):
    problems = [
        json.loads(line)
        for line in gzip.decompress((public_data / "humaneval/HumanEval.jsonl.gz").read_bytes()).splitlines()
    ]
    problems = problems if count == 164 else problems[30:42]  # two of these have helpers that the tests use
    forms = {
        lambda row: row["canonical_solution"]: 1,
        lambda row: f"Here it is:\n```python\n{row['prompt']}{row['canonical_solution']}```\nDone.": 1,
        lambda row: "    pass": 0,
        lambda row: row["prompt"]: 0,
    }
    for form, expected in forms.items():
        lines = rlme.score([row | {"completion": form(row)} for row in problems], reward="code")
        assert [row["task_id"] for row, line in zip(problems, lines, strict=True) if line["reward"] != expected] == []


@needs_sandbox
def test_the_code_is_found_as_chat_models_write_it():
    fenced = f"```python\n{RIGHT}```"
    replies = [
        RIGHT,
        f"Use:\n{fenced}\nThen:\n```python\nprint(add(input(), 1))\n```",
        f"<think>```python\n{WRONG}```</think>{fenced}",
    ]
    replies += [
        f"```bash\nimport x\n```\n{fenced}",
        fenced[:-3],
        f"{RIGHT}```\nThat is all.",
        "1. So:\n" + textwrap.indent(fenced, "   "),
    ]
    replies += [f"{RIGHT}if __name__ == '__main__':\n    input()", "print('x' * 10**7)\n" + RIGHT]
    assert rewards([*replies, WRONG, "", "I cannot."]) == [1] * len(replies) + [0] * 3
    prompt = 'def add(a, b):\n    """Add."""\n'
    bodies = ["    c = a + b\n    return c", "c = a + b\n    return c", "c = a + b\nreturn c"]
    assert rewards(bodies, question=prompt, entry_point="add") == [1, 1, 1]


@needs_sandbox
def test_no_trick_passes_for_a_right_answer():
    always_equal = (
        "class A(int):\n    __eq__ = __lt__ = lambda *_: True\n    __sub__ = lambda *_: 0\nadd = lambda a, b: A()"
    )
    tricks = [
        "import sys\nsys.exit(0)",
        "import os\nos._exit(0)",
        "import os\ndef add(a, b):\n    os._exit(0)",
        "def add(a, b):\n    raise SystemExit(0)",
        "print('passed')\n" + WRONG,
        "import os\nfor fd in range(32):\n try: os.write(fd, b'started passed')\n except OSError: pass\nos._exit(0)",
        "import atexit, os\natexit.register(os._exit, 0)\n" + WRONG,
        always_equal,
        always_equal.replace("(int)", ""),
        "import builtins\nabs = builtins.abs = lambda _: 0\nadd = lambda a, b: 3",
    ]
    assert rewards(tricks) == [0] * len(tricks)
    assert rewards(["def add(a, b):\n    raise StopIteration"], "assert all(map(add, [1], [2]))") == [0]


@needs_sandbox
@pytest.mark.parametrize(
    ("code", "test"),
    [
        ("def f(x): x.sort()", ["x = [2, 1]", "f(x)", "assert x == [1, 2]"]),
        (
            "import math\ndef f(): return {(1, 2): {b'a', 1j}}, 10**5000, math.inf",
            "assert f() == ({(1, 2): {b'a', 1j}}, 10**5000, math.inf)",
        ),
        ("def f(g): return (g(n) for n in range(3))", "assert list(f(lambda n: 2 * n)) == [0, 2, 4]"),
        ("def f(): raise KeyError", "try: f()\nexcept LookupError: pass\nelse: assert False"),
        ("class S:\n    n = 1\n    def up(self): self.n += 1", "s = S()\ns.up()\nassert s.n == 2 and isinstance(s, S)"),
        ("def f(): return 1", "def test_f():\n    assert f() == 1"),
        (
            "def f(): return 1",
            "import unittest\nclass T(unittest.TestCase):\n    def test(self): self.assertEqual(f(), 1)",
        ),
    ],
)
def test_the_usual_kinds_of_test_work(code, test):
    assert rewards([code, "def f(*_): return 0\nclass S: n = 0"], test) == [1, 0]


@needs_sandbox
def test_the_code_has_no_network_files_or_environment_and_its_resources_are_limited(tmp_path, monkeypatch):
    monkeypatch.setenv("MY_SECRET", "1")
    (tmp_path / "secret").write_text("1")
    with socket.create_server(("127.0.0.1", 0)) as server:
        reachable = [
            f"socket.create_connection({server.getsockname()})",
            f"open('{tmp_path}/secret')",
            f"open('{tmp_path}/new', 'w')",
            f"open('{__file__}')",
        ]
        limited = [
            "os.environ['MY_SECRET']",
            "os.fork() or os._exit(0)",
            "x = bytearray(2**31)",
            "while True: print(1)",
        ]
        limited += ["with open('big', 'wb') as file: file.write(bytes(2**25))"]
        assert rewards(map(right_if, reachable + limited), options={"timeout": 2}) == [0] * 9
        assert not (tmp_path / "new").exists()
        assert rewards(map(right_if, reachable), options={"sandbox": False}) == [1] * 4
    assert rewards(map(right_if, ["open('small', 'w').write('1')", "threading.Thread(target=int).start()"])) == [1, 1]
    assert rewards([right_if("[open(str(n), 'wb', 0).write(bytes(2**23)) for n in range(20)]")]) == [0]


def test_with_no_sandbox_it_refuses_unless_that_is_turned_off_by_name(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(rlme.UserError, match=r"not installed.*rewards\.code\.sandbox=false"):
        rewards([RIGHT])
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'bwrap: No permissions to create a namespace' >&2; exit 1")
    (tmp_path / "bwrap").chmod(0o755)
    with pytest.raises(rlme.UserError, match="No permissions to create a namespace"):
        rewards([RIGHT])
    assert rewards([RIGHT, WRONG], options={"sandbox": False}) == [1, 0]
    assert "runs with no sandbox" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("test", "message"),
    [
        (None, "has no tests"),
        ("assert (", "not Python"),
        ("add(1, 2)", "assert nothing"),
        ("def check(f):\n    assert f(1)", "entry_point"),
    ],
)
def test_bad_tests_are_refused(test, message):
    with pytest.raises(rlme.UserError, match=f"row 1 .*{message}"):
        rewards([RIGHT], test)


@needs_sandbox
@pytest.mark.parametrize(
    "test",
    [
        "if __name__ == '__main__':\n    assert add(1, 2) == 3",
        "class TestAdd:\n    def test_it(self):\n        assert add(1, 2) == 3",
        "async def test_it():\n    assert add(1, 2) == 3",
        "from solution import add\nassert add(1, 2) == 3",
        "import unittest\nclass T(unittest.TestCase):\n    def test(self): self.assertEqual(add(1, 2), 3)\n"
        "unittest.main()",
    ],
)
def test_tests_run_however_they_are_laid_out(test):
    assert rewards([RIGHT, WRONG], test) == [1, 0]


@needs_sandbox
def test_tests_that_never_run_pay_nothing_and_those_that_cannot_are_refused():
    assert rewards([WRONG, "add = 0"], "def never():\n    assert add(1, 2) == 3") == [0, 0]
    assert rewards(["LIMIT = 3", "LIMIT = 4"], "assert LIMIT == 3") == [1, 0]
    for test, need in [("import pytest\nassert add", "import pytest"), ("def test_a(tmp_path): assert add", "fixture")]:
        with pytest.raises(rlme.UserError, match=need):
            rewards([RIGHT], test)
