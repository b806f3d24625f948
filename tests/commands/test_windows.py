import subprocess
import sys

import pytest

# The standard library reads the platform as it is imported, so the pretence begins after that.
ON_WINDOWS = """
import sys
import asyncio, zoneinfo, typer.main
sys.modules["fcntl"] = sys.modules["resource"] = None
import rlme.cli
sys.platform = "win32"
"""


def on_windows(code, *arguments):
    return subprocess.run([sys.executable, "-c", ON_WINDOWS + code, *arguments], capture_output=True, text=True)


def test_a_command_says_in_one_line_that_it_needs_wsl():
    result = on_windows("rlme.cli.main()", "train", "--question", "Is it polite?")
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert "wsl --install" in result.stderr


@pytest.mark.parametrize("arguments", [["--help"], ["train", "--help"]])
def test_help_is_still_shown(arguments):
    result = on_windows("rlme.cli.main()", *arguments)
    assert result.returncode == 0 and "Usage: rlme" in result.stdout


def test_python_is_told_the_same_and_can_still_read_an_answer():
    result = on_windows("print(rlme.final_answer('It is 7.')); rlme.train()")
    assert result.stdout == "7\n"
    assert "UserError: rlme needs Linux or macOS" in result.stderr.splitlines()[-1]
