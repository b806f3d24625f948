import json

import pytest
from helpers import rewards_of, sample, scorer_for
from rlme.rewards import JsonSchema

import rlme

PERSON = {
    "type": "object",
    "properties": {"age": {"$ref": "#/$defs/age"}},
    "required": ["age"],
    "$defs": {"age": {"type": "number"}},
}


def rewards(replies, reward, **row):
    return [line["reward"] for line in rlme.score([{"completion": reply, **row} for reply in replies], reward=reward)]


def test_only_a_whole_reply_that_fits_is_paid():
    right = ['{"age": 3}', ' {"age": 3.5, "more": []}\n', '<think>{"age": "x"}</think>{"age": 1}']
    wrong = [
        "",
        "{}",
        '{"age": "3"}',
        'Sure: {"age": 3}',
        '{"age": 3} Done.',
        '{"age": NaN}',
        '{"age": 1e999}',
        "{'age': 3}",
    ]
    wrong += ['{"age": "x", "age": 3}', "[" * 100_000, '```json\n{"age": 3}\n```']
    assert rewards(right + wrong, JsonSchema(PERSON)) == [1] * len(right) + [0] * len(wrong)
    assert rewards([wrong[-1], wrong[-1] + " Done."], JsonSchema(PERSON, allow_fence=True)) == [1, 0]
    assert rewards(["12"], JsonSchema({"type": "integer"}), finish_reason="length") == [0]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_schema_comes_from_a_file(cli, tmp_path, encoding):
    (tmp_path / "person.json").write_text(json.dumps(PERSON), encoding=encoding)
    (tmp_path / "rows.jsonl").write_text('{"completion": "{\\"age\\": 3}"}\n{"completion": "3"}\n')
    lines = cli("score", "rows.jsonl", "--reward=json_schema", "--set=rewards.json_schema.schema=person.json").lines
    assert [(line["reward"], line["parts"]["json_schema/parses"]) for line in lines] == [(1, 1), (0, 1)]


def test_the_schema_comes_from_a_column_as_text_or_as_a_padded_struct():
    for cell in (json.dumps(PERSON), PERSON | {"items": None}):
        assert rewards(['{"age": 3}', "[]"], "json_schema", **{"JSON Schema": cell}) == [1, 0]
    assert rewards(["[]"], JsonSchema(column="shape"), shape={"type": "array"}) == [1]


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ("", "row 1 has no schema under `schema`"),
        ("gone.json", "Cannot read the schema"),
        ("{'type': 1}", "no valid JSON Schema"),
        ({"type": "text"}, r"at \$.type"),
        ({"name": "Ann"}, "may be an example"),
        ({"items": {"$ref": "other.json"}}, "fetches no other"),
    ],
)
def test_a_bad_schema_is_refused(schema, message):
    with pytest.raises(rlme.UserError, match=message):
        rewards(["1"], JsonSchema(schema))


def test_an_opening_is_the_start_of_the_value_and_null_can_be_asked_for():
    with scorer_for(JsonSchema(PERSON)) as scorer:
        group = [sample(text, opening='Here: {"age":') for text in (" 3}", ' "3"}', '{"age": 3}')]
        assert rewards_of(scorer, group) == [1, 0, 0]
    assert rewards(['{"a": null}', '{"a": 1}'], JsonSchema(), schema={"properties": {"a": {"const": None}}}) == [1, 0]
