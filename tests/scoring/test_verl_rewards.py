import pytest

import rlme


def verl_row(ground_truth):
    return {
        "data_source": "countdown",
        "prompt": [{"role": "user", "content": "Make 7."}],
        "reward_model": {"style": "rule", "ground_truth": ground_truth},
        "extra_info": {"index": 4},
        "completion": "<think>3 + 4</think> 7",
    }


@pytest.mark.parametrize("ground_truth", ["So \\boxed{7}", 7, ["7", "seven"], {"target": 7, "numbers": [3, 4]}])
def test_a_function_gets_what_verl_would_pass(train, ground_truth):
    calls = []

    def compute_score(data_source, solution_str, ground_truth, extra_info=None, bonus=0):
        calls.append((data_source, solution_str, ground_truth, extra_info))
        return {"score": 1 + bonus, "acc": True, "pred": "7"}

    (line,) = rlme.score([verl_row(ground_truth)], reward=compute_score, settings={"rewards.compute_score.bonus": 2})
    assert calls == [("countdown", "<think>3 + 4</think> 7", ground_truth, {"index": 4})]
    assert line["parts"] == {"compute_score": 3, "compute_score/acc": 1}
    if isinstance(ground_truth, dict):
        assert train(data=[verl_row(ground_truth)], reward=compute_score, steps=1).metrics[0]["reward"] == 1


def test_it_may_be_async_take_fewer_arguments_and_read_plain_rows():
    async def compute_score(solution_str, ground_truth, **kwargs):
        return solution_str == ground_truth and kwargs["extra_info"] == {}

    rows = [{"completion": text, "answer": "7"} for text in "78"]
    assert [line["reward"] for line in rlme.score(rows, reward=compute_score)] == [1, 0]


def test_mistakes_are_named():
    with pytest.raises(rlme.UserError, match=r"cannot be called as verl would .*'judge'"):
        rlme.score([verl_row("7")], reward=lambda solution_str, ground_truth, judge: 1)
    with pytest.raises(rlme.UserError, match="no `score`"):
        rlme.score([verl_row("7")], reward=lambda solution_str, ground_truth: {"acc": 1})
