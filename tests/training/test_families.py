"""The table of families in docs/models.md, on the transformers engine. Each cell must say what happens."""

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
