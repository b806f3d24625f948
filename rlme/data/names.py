"""What a column's name says about it: the role that it usually plays, and whether it is a label.

`roles` matches these against a source's columns. All are spelled as `rows.plain_name` gives them.
"""

import re
from functools import lru_cache

from rlme.data.rows import plain_name

# The last reply in one of these is a reference. In any other column it is the reply's opening.
WHOLE_CONVERSATIONS = ("messages", "conversations", "conversation")
INSTRUCTIONS = ("instruction", "instructions")  # an `input` beside one is what it is to be applied to
PREFERENCES = ("chosen", "rejected")
# A whole reply, which is a reference only where no column holds a bare answer.
REPLIES = ("output", "response", "completion", "outputs", "responses", "completions", "solutions", "labels")
ALTERNATIVES = ("correct_answers", "answer_aliases", "aliases")  # further accepted answers

_QUESTIONS = ("question", "prompt", "problem", "instruction", "query", "messages", "conversations")
_OTHER_QUESTIONS = (
    "questions", "prompts", "problems", "instructions", "queries", "question_text", "question_stem", "conversation",
)  # fmt: skip
_CONTEXTS = ("context", "passage", "input")
_OTHER_CONTEXTS = ("contexts", "passages", "inputs", "body", "article", "story", "paragraph")
_ANSWERS = ("answer", "answers", "ground_truth", "reward_model")
_QUALIFIED_ANSWERS = (
    "final_answer", "best_answer", "correct_answer", "expected_answer", "gold_answer", "reference_answer",
    "answer_key", "answerkey",
)  # fmt: skip
_LOOSE_ANSWERS = ("reference", "solution", "target", "label")
_OTHER_ANSWERS = (
    "correct_answers", "golden_answers", "gold_answers", "answers_spans", "references", "targets", "gold",
    "expected_output",
)  # fmt: skip
_SYSTEMS = ("system", "system_prompt")

Tiers = tuple[tuple[str, ...], ...]

# By `data.rules`, then by role. A tier of names is tried only where the data has none of an earlier
# tier. Within a tier the likeliest name comes first. A column that fits two roles takes the earlier.
USUAL_NAMES: dict[int, dict[str, Tiers]] = {
    1: {
        "question": (_QUESTIONS, ("input",)),
        "context": (_CONTEXTS,),
        "answer": (_ANSWERS + _LOOSE_ANSWERS,),
        "system": (_SYSTEMS,),
    },
    2: {
        "question": (_QUESTIONS, _OTHER_QUESTIONS, ("input", "inputs")),
        "context": (_CONTEXTS, _OTHER_CONTEXTS),
        "answer": (_ANSWERS + _QUALIFIED_ANSWERS + _LOOSE_ANSWERS, _OTHER_ANSWERS, REPLIES),
        "system": (_SYSTEMS,),
    },
}
USUAL_NAMES[3] = USUAL_NAMES[2]  # these rules add only the column `tools`
# These mean too many things to count anywhere but beside the options of a multiple choice.
NAMES_BESIDE_OPTIONS = {
    "question": ("stem", "ctx", "goal", "sentence"),
    "answer": (
        "answer_idx", "answer_index", "correct", "correct_option", "correct_choice", "correct_index", "cop",
    ),
}  # fmt: skip

_FIRST_LABELS = {
    *_ANSWERS, *_LOOSE_ANSWERS, "messages", "conversations", "plausible_answers", "extra_info", "output", "completion",
}  # fmt: skip
_OTHER_LABELS = {
    *WHOLE_CONVERSATIONS, *ALTERNATIVES, "answerkey", "cop", "exp", "support", "supporting_facts", "evidence",
    "multiple_choice_scores", "target_scores",
}  # fmt: skip
# A name is a label's if it ends in one of these words, in the singular or the plural.
_LABEL_WORDS = {
    "answer", "solution", "reference", "target", "label", "gold", "truth", "output", "response", "completion",
    "reply", "generation", "chosen", "rejected", "correct", "incorrect", "distractor", "rationale", "explanation",
    "reasoning", "cot", "equation",
}  # fmt: skip
# These say only in what form a thing is given, as in `answer_index`.
_FORM_WORDS = {"idx", "index", "key", "letter", "text", "content", "value", "option", "choice", "span", "list"}
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")  # it parts `answerKey` as well as `answer_key`


@lru_cache(maxsize=1024)
def is_label_name(name: str, rules: int) -> bool:
    """Tell whether a column gives the answer away, even where another is taken as the answer.

    `Incorrect Answer 2`, `answer_idx` and `r1_solution` do. `target_language` does not.
    """
    if plain_name(name) in _FIRST_LABELS:
        return True
    if rules == 1:
        return False
    words = [word.lower().removesuffix("s") for word in _WORD.findall(name)]
    nouns = [word for word in words if len(word) > 1 and word not in _FORM_WORDS]
    return plain_name(name) in _OTHER_LABELS or (bool(nouns) and nouns[-1] in _LABEL_WORDS)
