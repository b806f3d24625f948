import pytest

from rlme.reporting.printer import Printer

PROSE = "The judge pays for a long-winded reply, so try --set rewards.judge.shows_problem=never or another judge."


@pytest.fixture
def narrow(monkeypatch):
    monkeypatch.setenv("COLUMNS", "50")
    monkeypatch.setenv("NO_COLOR", "1")


def test_on_a_terminal_prose_wraps_between_words_and_clear_of_its_label(narrow, monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    Printer().table({"judge": PROSE})
    first, *later = lines = capsys.readouterr().out.splitlines()
    assert later and all(len(line) <= 50 for line in lines)
    assert first.startswith("judge    ") and all(line.startswith(" " * 9) for line in later)
    assert " ".join(lines).split() == ["judge", *PROSE.split()]


def test_in_a_log_prose_stays_on_one_line(narrow, capsys):
    Printer().table({"judge": PROSE})
    assert capsys.readouterr().out == f"judge    {PROSE}\n"
