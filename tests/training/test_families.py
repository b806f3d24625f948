"""The table of families in docs/models.md, on the transformers engine. Each cell must say what happens."""

import shutil

import pytest
from families import FAMILIES
from helpers import families_table, load_reference, reference_logprobs
from peft import PeftModel

COLUMNS = {"transformers, LoRA": 4, "transformers, all weights": 0}
PAIR = (tuple(range(10, 30)), (5, 6, 7, 8))


def test_the_table_lists_every_family():
    assert list(families_table()) == list(FAMILIES)


@pytest.mark.parametrize("column", COLUMNS)
@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_trains_exports_and_reloads(train, family, cli, name, column):
    row, rank = families_table()[name], COLUMNS[column]
    settings = {"model.lora_rank": rank, "eval.size": 0, "checkpoint.every": 0, "prompt.template": "{{ question }}"}
    run = train(settings, model=family(name), reward="random")
    # The second step samples from the weights that the first one trained.
    assert max(line["logprob_gap"] for line in run.metrics) < 1e-4
    assert row["Shares prefixes"] == ("yes" if run.info["shares_prefixes"] else "no")
    leaves_experts_out = any("mixture of experts" in warning for warning in run.info["warnings"])
    assert row[column] == ("yes, but not the experts" if leaves_experts_out else "yes")

    assert cli("export", run.path, "--out", "exported").status == 0
    untrained = reference_logprobs(load_reference(family(name)), *PAIR)
    if rank:
        trained = PeftModel.from_pretrained(load_reference(family(name)), run.path / "model")
    else:
        trained = load_reference(run.path / "model")
    exported = reference_logprobs(load_reference("exported"), *PAIR)
    assert (exported - reference_logprobs(trained, *PAIR)).abs().max() < 1e-4
    assert (exported - untrained).abs().max() > 0.02


@pytest.mark.parametrize("max_tokens", [8, 250])
def test_phis_engine_and_learner_agree_on_either_side_of_its_original_length(train, family, max_tokens):
    """That length is 256 here. Past it, transformers alone would change its frequencies in mid-reply."""
    settings = {"rollout.max_tokens": max_tokens, "rollout.prompts": 1, "eval.size": 0}
    run = train(settings, model=family("Phi-4-mini"), reward="random", steps=1)
    assert run.metrics[0]["logprob_gap"] < 1e-4


def test_an_exported_model_with_a_vision_tower_keeps_its_image_processor(train, family, cli, tmp_path):
    model = shutil.copytree(family("Gemma 3"), tmp_path / "model")
    (model / "preprocessor_config.json").write_text('{"image_seq_length": 4}')
    for rank in (0, 4):
        run = train({"model.lora_rank": rank, "eval.size": 0}, model=str(model), reward="random", steps=1)
        assert cli("export", run.path, "--out", f"rank{rank}").status == 0
        assert (tmp_path / f"rank{rank}/preprocessor_config.json").read_text() == '{"image_seq_length": 4}'
