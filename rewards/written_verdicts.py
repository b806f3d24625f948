"""The last piece of a judge that writes: it may reason first, and its verdict is read from its last line.

    The reply says sorry, and offers a new card.
    Verdict: yes

verdicts.py has the other reader, which needs log-probs.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from textwrap import shorten

from rlme import LanguageModel

from .verdicts import TOO_LONG, Query, Verdict, no_verdict

# A written no is paid as this P(yes), and a yes as 1. Paid as 0, it would swamp every other reward.
P_YES_OF_A_NO = 0.05

_MARKUP = re.compile(r"</?\w+>|[*_`#$\[\](){}>\"'“”‘’]|\\boxed|\\text|^\s*[-•]\s")
_LABEL = re.compile(
    r"(?:(?:so|thus|therefore),? )?(?:(?:the|my) )?(?:(?:final|overall) )?"
    r"(?:verdict|grade|answer|score|rating|judge?ment|conclusion|decision)(?: is)?\s*[:=–—]?\s*(?:- )?"
)
_SENTENCE_END = re.compile(r"[.!?] ")
_GRADE = re.compile(r"(?P<grade>-?\d+(?:\.\d+)?)(?:\s*(?:/|out of)\s*(?P<top>\d+))?")
_QUOTED_CHARACTERS = 80


@dataclass(frozen=True, kw_only=True)
class WrittenReader:
    """Has a model write, and reads its yes or no, or with a `scale` its grade."""

    max_tokens: int
    scale: tuple[int, int] | None = None  # the lowest grade and the highest

    def read(self, model: LanguageModel, queries: Sequence[Query]) -> list[Verdict]:
        prompts = [f"{query.prompt.rstrip()}\n\n{self._instruction(query)}" for query in queries]
        writings = model.write(prompts, self.max_tokens)
        return [self._verdict(model, query, writing) for query, writing in zip(queries, writings, strict=True)]

    def _instruction(self, query: Query) -> str:
        if self.scale:
            lowest, highest = self.scale
            last_line = f'"Grade: N", where N is from {lowest} (worst) to {highest} (best)'
        else:
            last_line = f'"Verdict: {query.yes}" or "Verdict: {query.no}"'
        return f"You may reason first. End with a line that reads only {last_line}."

    def _verdict(self, model: LanguageModel, query: Query, writing: str | None) -> Verdict:
        if writing is None:
            return TOO_LONG
        lines = _plain_lines(writing)
        if not lines:
            return no_verdict(f"the judge {model.name} wrote no verdict")

        # A judge may put its verdict at the end of a paragraph, as a sentence with a label.
        *_, last_sentence = _SENTENCE_END.split(lines[-1])
        if _LABEL.match(last_sentence):
            lines.append(last_sentence)

        share = self._share(lines[-1], query)
        if share is None:
            ending = shorten(lines[-1], _QUOTED_CHARACTERS)
            return no_verdict(f'the judge {model.name} ended with "{ending}", which is no verdict')
        # A verdict against a reply counts even if copied, or the reply could escape it by holding it.
        if _is_copied(lines, query.judged if share > 0 else query.rival):
            return no_verdict(f"the judge {model.name} ended with a verdict that the reply itself holds")
        return Verdict(p_yes=share, log_yes=math.log(P_YES_OF_A_NO + (1 - P_YES_OF_A_NO) * share))

    def _share(self, line: str, query: Query) -> float | None:
        """Read a line as 1 for yes, 0 for no, or a grade's place between them. It must say nothing else."""
        label = _LABEL.match(line)
        said = line[label.end() :] if label else line
        if not self.scale:
            return {_plain(query.yes): 1.0, _plain(query.no): 0.0}.get(said.removeprefix("response "))

        lowest, highest = self.scale
        match = _GRADE.fullmatch(said)
        if not match or int(match["top"] or highest) != highest or not lowest <= float(match["grade"]) <= highest:
            return None
        return (float(match["grade"]) - lowest) / (highest - lowest)


def _is_copied(lines: list[str], reply: str) -> bool:
    """Whether the judge's ending is in the reply, word for word.

    "verdict: yes" is ending enough. A bare "yes" may be anyone's, so the line before it must be there too.
    """
    is_labelled = bool(_LABEL.match(lines[-1]))
    if not is_labelled and len(lines) == 1:
        return False
    ending = lines[-1] if is_labelled else " ".join(lines[-2:])
    return bool(re.search(rf"(?<!\w){re.escape(ending)}(?!\w)", " ".join(_plain_lines(reply))))


def _plain_lines(text: str) -> list[str]:
    return [line for line in map(_plain, text.splitlines()) if any(map(str.isalnum, line))]


def _plain(line: str) -> str:
    """Take off a line's markup, case and closing stop, so that `**Verdict:** Yes.` is `verdict: yes`."""
    return " ".join(_MARKUP.sub(" ", line).lower().split()).rstrip(" .!")
