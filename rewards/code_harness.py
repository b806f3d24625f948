"""The program inside the sandbox. It runs a reply's code and a row's tests, and prints `passed` if they pass.

The two run in separate processes, which exchange only plain data. So the reply cannot read the
tests, end them early, print their verdict, or return an object that claims to equal everything.
It may use only the standard library, since nothing else is in the sandbox.
"""

import ast
import builtins
import collections
import ctypes
import datetime
import decimal
import fractions
import importlib
import json
import operator
import os
import resource
import struct
import sys
import textwrap
import types
from collections.abc import Callable
from contextlib import suppress
from typing import Any

_MESSAGE_BYTES = 16 * 2**20  # of one call or its result, and of one file
_OPEN_FILES = 32

# Passing values between the two processes

_CONTAINERS = {kind.__name__: kind for kind in (list, tuple, set, frozenset, collections.deque)}
# Other plain values: how each is taken apart into arguments of its constructor.
_PARTS: dict[Any, Callable[[Any], Any]] = {
    bytes: lambda value: [list(value)],
    bytearray: lambda value: [list(value)],
    complex: operator.attrgetter("real", "imag"),
    range: operator.attrgetter("start", "stop", "step"),
    slice: operator.attrgetter("start", "stop", "step"),
    decimal.Decimal: lambda value: [str(value)],
    fractions.Fraction: operator.attrgetter("numerator", "denominator"),
    datetime.datetime: lambda value: [*value.timetuple()[:6], value.microsecond],
    datetime.date: operator.attrgetter("year", "month", "day"),
    datetime.timedelta: operator.attrgetter("days", "seconds", "microseconds"),
}
# Tests may rely on the reply's import of one of these.
_LENT_MODULES = ("cmath", "collections", "datetime", "functools", "heapq", "itertools", "json", "math", "re", "string")
_CONSTRUCTORS = {kind.__name__: kind for kind in _PARTS}

# What the tests may do with one of the reply's objects. They compare it only with another of those.
_UNARY = {
    "getattr": getattr, "setattr": setattr, "getitem": operator.getitem, "setitem": operator.setitem,
    "delitem": operator.delitem, "len": len, "iter": iter, "next": next, "bool": bool, "str": str, "repr": repr,
}  # fmt: skip
_BINARY = {name: getattr(operator, name) for name in ("eq", "lt", "le", "add", "sub", "mul", "truediv")}
_CALL = {"call": lambda function, arguments, keywords: function(*arguments, **keywords)}


class Remote:
    """Stands for an object of the other process that is not plain data, such as a function."""

    def __init__(self, peer: "Peer", number: int) -> None:
        vars(self).update(_peer=peer, _number=number)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._peer.ask("call", self, arguments, keywords)

    def __getattr__(self, name: str) -> Any:
        return self._peer.ask("getattr", self, name)

    def __instancecheck__(self, instance: Any) -> bool:
        return type(instance) is Remote and self._peer.ask("isinstance", instance, self)

    def __hash__(self) -> int:
        return self._number


def _forward(operation: str) -> Callable[..., Any]:
    def method(self: Remote, *arguments: Any) -> Any:
        if operation in _BINARY and type(arguments[0]) is not Remote:
            return NotImplemented
        return self._peer.ask(operation, self, *arguments)

    return method


for _operation in (*_UNARY, *_BINARY):
    setattr(Remote, f"__{_operation}__", _forward(_operation))


class Peer:
    """One end of the pipes between the tests and the reply. It does only these `operations` for the other end."""

    def __init__(self, read_end: int, write_end: int, operations: dict[str, Callable[..., Any]]) -> None:
        self._input = os.fdopen(read_end, "rb")
        self._output = os.fdopen(write_end, "wb")
        self._operations = operations
        self._lent: dict[int, Any] = {}  # the objects that the other end has a `Remote` for
        self.questions = 0

    def ask(self, operation: str, *arguments: Any) -> Any:
        """Have the other end do this, and return its result or raise its error."""
        self.questions += 1
        self._send("ask", operation, self._encode(arguments))
        kind, first, second = self.serve()
        if kind == "error":
            raise _error_named(first, str(second), operation)
        if operation == "call":
            for argument, changed in zip(arguments[1], self._decode(second), strict=True):
                _change_in_place(argument, changed)
        return self._decode(first)

    def serve(self) -> Any:
        """Answer the other end's questions, until it sends something else."""
        while True:
            try:
                kind, operation, encoded = message = json.loads(self._input.readline(_MESSAGE_BYTES))
            except (ValueError, TypeError, RecursionError, MemoryError):
                os._exit(1)  # it has ended, or broken the protocol. A test must not be able to catch this
            if kind != "ask":
                return message
            try:
                arguments = self._decode(encoded)
                result = self._operations[operation](*arguments)
                self._send("result", self._encode(result), self._encode(arguments[1] if operation == "call" else ()))
            except Exception as error:
                builtin_kind = next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
                self._send("error", builtin_kind.__name__, str(error))

    def _send(self, *message: Any) -> None:
        line = json.dumps(message).encode() + b"\n"
        try:
            self._output.write(line)
            self._output.flush()
        except OSError:
            os._exit(1)

    def _encode(self, value: Any) -> Any:
        if type(value) is Remote:
            return ["yours", value._number]
        if value is None or isinstance(value, int | float | str):
            return value
        if isinstance(value, dict):
            return ["dict", [self._encode(item) for item in value.items()]]
        if isinstance(value, types.ModuleType):
            return ["module", value.__name__]
        for name, kind in _CONTAINERS.items():
            if isinstance(value, kind):
                return [name, list(map(self._encode, value))]
        if type(value) in _PARTS:
            return [type(value).__name__, list(map(self._encode, _PARTS[type(value)](value)))]
        self._lent[id(value)] = value
        return ["mine", id(value)]

    def _decode(self, encoded: Any) -> Any:
        if not isinstance(encoded, list):
            return encoded
        kind, content = encoded
        if kind == "yours":
            return self._lent[content]
        if kind == "mine":
            return Remote(self, content)
        if kind == "module":  # a fresh one, since the other end may have changed its own
            return importlib.import_module(content) if content in _LENT_MODULES else None
        items = list(map(self._decode, content))
        if kind in _CONSTRUCTORS:
            return _CONSTRUCTORS[kind](*items)
        return dict(items) if kind == "dict" else _CONTAINERS[kind](items)


def _error_named(name: str, message: str, operation: str) -> Exception:
    """The built-in error of this name, unless that could end a test as if it had passed."""
    kind = getattr(builtins, name, None)
    ends_a_loop = kind is StopIteration and operation != "next"
    if isinstance(kind, type) and issubclass(kind, Exception) and not ends_a_loop:
        with suppress(TypeError):
            return kind(message)
    return RuntimeError(message)


def _change_in_place(argument: Any, changed: Any) -> None:
    """A function may change a list, a dict or a set that it was given."""
    if isinstance(argument, list) and argument != changed:
        argument[:] = changed
    elif isinstance(argument, dict | set) and argument != changed:
        argument.clear()
        argument.update(changed)


# The reply's process

# The numbers of clone and clone3, and of the calls that are refused: fork, vfork, and those that
# could take memory past the limit (shmget, msgget, semget, memfd_create, unshare, io_uring_setup).
_SYSTEM_CALLS = {
    "x86_64": (0xC000003E, 56, 435, (57, 58, 29, 68, 64, 319, 272, 425)),
    "aarch64": (0xC00000B7, 220, 435, (194, 186, 190, 279, 97, 425)),
}


def _forbid_processes() -> None:
    """Refuse new processes by seccomp, and allow threads. Root is exempt from the usual limit on processes."""
    if sys.platform != "linux" or os.uname().machine not in _SYSTEM_CALLS:
        resource.setrlimit(resource.RLIMIT_NPROC, (0, 0))
        return
    architecture, clone, clone3, refused = _SYSTEM_CALLS[os.uname().machine]
    load, if_equal, if_at_least, if_has_bits, answer = 0x20, 0x15, 0x35, 0x45, 0x06  # BPF's instructions
    allow, refuse, pretend_missing = (answer, 0, 0, 0x7FFF0000), (answer, 0, 0, 0x50001), (answer, 0, 0, 0x50026)

    # A jump gives the instructions to skip if it holds, and those to skip if not.
    program = [(load, 0, 0, 4), (if_equal, 1, 0, architecture), refuse]
    program += [(load, 0, 0, 0), (if_at_least, 0, 1, 0x40000000), refuse]  # x86's second set of numbers
    program += [(if_equal, 0, 1, clone3), pretend_missing]  # its flags cannot be read, so libc is to use clone
    for number in refused:
        program += [(if_equal, 0, 1, number), refuse]
    program += [
        (if_equal, 1, 0, clone),
        allow,
        (load, 0, 0, 16),
        (if_has_bits, 0, 1, 0x10000),
        allow,
        refuse,
    ]  # CLONE_THREAD

    instructions = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *instruction) for instruction in program))
    _prctl(38, 1)  # PR_SET_NO_NEW_PRIVS
    _prctl(22, 2, struct.pack("HP", len(program), ctypes.addressof(instructions)))  # PR_SET_SECCOMP, with a filter


def _prctl(option: int, value: int, pointer: bytes | None = None) -> None:
    if ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), pointer, None, None):
        raise OSError(f"prctl({option}) failed")


def _load_reply(code: str, prelude: str, entry_point: str) -> dict[str, Any]:
    """Run the reply's code. After a prelude it may be whole definitions, or the body of the last function."""
    module = sys.modules["solution"] = types.ModuleType("solution")
    exec(prelude, vars(module))
    if prelude and not _has_own_definition(code, entry_point):
        start = prelude.rstrip() + "\n"
        # A body may have lost the indentation of its first line, or of all its lines.
        bodies = (code, "    " + code.lstrip(" "), textwrap.indent(code, "    "))
        code = next((start + body for body in bodies if _compiles(start + body)), code)
    exec(code, vars(module))
    return vars(module)


def _has_own_definition(code: str, entry_point: str) -> bool:
    return any(line.startswith(f"def {entry_point}(") for line in code.splitlines())


def _compiles(code: str) -> bool:
    try:
        compile(code, "reply", "exec")
    except SyntaxError:
        return False
    return True


def _serve_reply(read_end: int, write_end: int, code: str, prelude: str, entry_point: str) -> None:
    names: dict[str, Any] = {}

    def load() -> list[str]:
        names.update(_load_reply(code, prelude, entry_point))
        return list(names)

    operations = {**_CALL, **_UNARY, **_BINARY, "isinstance": isinstance, "load": load, "get": names.get}
    Peer(read_end, write_end, operations).serve()


# The tests' process


def _run_tests(reply: Peer, tests: str, prelude: str, entry_point: str) -> bool:
    """The tests get the names that the reply defines, but Python's own and the prelude's helpers stay as they are."""
    program = compile(tests, "tests", "exec")
    solution = sys.modules["solution"] = types.ModuleType("solution")  # tests may import from the reply by this name
    names = vars(solution)
    exec(prelude, names)
    names.pop(entry_point, None)
    for name in _names_in(program).intersection(reply.ask("load")):
        if name == entry_point or not (name in names or hasattr(builtins, name)):
            names[name] = reply.ask("get", name)
    questions_before = reply.questions

    names["__name__"] = "__main__"
    if "unittest" in tests:
        vars(importlib.import_module("unittest"))["main"] = lambda *_, **__: None  # its cases are run below
    exec(program, names)
    if not _run_defined_tests([value for value in names.values() if type(value) is not Remote]):
        return False
    # Tests that never ran show nothing. A bare `assert` may have read a constant, which takes no question.
    has_bare_assert = any(isinstance(statement, ast.Assert) for statement in ast.parse(tests).body)
    return reply.questions > questions_before or (has_bare_assert and questions_before > 1)


def _run_defined_tests(defined: list[Any]) -> bool:
    """Run the functions and classes that pytest or unittest would find. A failure in one of pytest's kind raises."""
    unittest = sys.modules.get("unittest")
    for value in defined:
        if isinstance(value, types.FunctionType) and value.__name__.startswith("test"):
            if value.__code__.co_argcount == len(value.__defaults__ or ()):  # any other is a helper
                _run_test(value)
        elif unittest and isinstance(value, type) and issubclass(value, unittest.TestCase):
            if not unittest.defaultTestLoader.loadTestsFromTestCase(value).run(unittest.TestResult()).wasSuccessful():
                return False
        elif isinstance(value, type) and value.__name__.startswith("Test"):
            for method in (name for name in dir(value) if name.startswith("test")):
                _run_test(getattr(value(), method))
    return True


def _run_test(test: Callable[[], Any]) -> None:
    if isinstance(result := test(), types.CoroutineType):
        importlib.import_module("asyncio").run(result)  # it is slow to import, and seldom needed


def _names_in(code: types.CodeType) -> set[str]:
    inner = [_names_in(constant) for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return set(code.co_names).union(*inner)


def _set_limits(memory_mb: int, seconds: int) -> None:
    limits = {
        resource.RLIMIT_CPU: seconds + 1,  # in case whoever keeps the time is gone
        resource.RLIMIT_CORE: 0,
        resource.RLIMIT_FSIZE: _MESSAGE_BYTES,
        resource.RLIMIT_NOFILE: _OPEN_FILES,
    }
    if sys.platform == "linux":
        limits[resource.RLIMIT_AS] = memory_mb * 2**20
    for kind, limit in limits.items():
        resource.setrlimit(kind, (limit, limit))


def main() -> None:
    sys.set_int_max_str_digits(0)
    _set_limits(int(sys.argv[1]), int(sys.argv[2]))
    if sys.platform == "linux":
        _prctl(4, 0)  # PR_SET_DUMPABLE: the reply cannot attach to this process
    with open(0, "rb", buffering=0, closefd=False) as unbuffered:  # so that nothing of the tests is read yet
        code, prelude, entry_point = json.loads(unbuffered.readline())

    (tests_read, reply_write), (reply_read, tests_write) = os.pipe(), os.pipe()
    null = os.open(os.devnull, os.O_RDWR)
    if not os.fork():
        try:
            _forbid_processes()
            for descriptor in (0, 1, 2):
                os.dup2(null, descriptor)
            os.close(tests_read)
            os.close(tests_write)
            _serve_reply(reply_read, reply_write, code, prelude, entry_point)
        finally:
            os._exit(1)

    os.close(reply_read)
    os.close(reply_write)
    tests = json.loads(sys.stdin.read())
    verdict = os.dup(1)
    os.write(verdict, b"started")
    os.dup2(null, 1)
    os.dup2(null, 2)
    if _run_tests(Peer(tests_read, tests_write, _CALL), tests, prelude, entry_point):
        os.write(verdict, b" passed")
        os._exit(0)
    os._exit(1)


if __name__ == "__main__":
    main()
