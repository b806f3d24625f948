"""How `rlme doctor` reports faults. tests/training/test_gpu.py has the machine on which all is well."""

import tempfile

from rlme.core.redaction import redacted


def statuses(outcome):
    (report,) = outcome.lines
    return {name: finding["status"] for name, finding in report["checks"].items()}


def test_a_broken_ray_hides_no_other_check_and_shows_nothing_private(cli, tiny, monkeypatch, tmp_path):
    def broken_ray():
        raise OSError(f"cannot write {tmp_path}/.ray with hf_abcdefghij")

    monkeypatch.setattr("rlme.commands.doctor.private_ray", broken_ray)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("HF_TOKEN", "hf_abcdefghij")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    outcome = cli("doctor", "--model", tiny(), "--engine", "transformers", "--json")

    assert outcome.status == 1
    assert statuses(outcome)["ray"] == "failed" and statuses(outcome)["step"] == "ok"
    assert "cannot write ~/.ray with $HF_TOKEN" in outcome.err and "--no-ray" in outcome.err
    assert tiny() not in outcome.out + outcome.err
    assert not list(tmp_path.iterdir())


def test_an_engine_that_keeps_its_old_weights_fails_the_step(cli, monkeypatch):
    monkeypatch.setattr("rlme.engines.transformers_engine.TransformersEngine.load", lambda *_: None)
    # This is the precision whose limit on the gap is the widest.
    outcome = cli("doctor", "--no-ray", "--engine", "transformers", "--set", "model.dtype=bfloat16")
    assert outcome.status == 1
    assert "At step 2 the engine's log-probs differ" in outcome.out and "Failed: step." in outcome.out


def test_a_model_that_cannot_be_opened_is_one_failure(cli):
    outcome = cli("doctor", "--model", "./missing", "--no-ray", "--json")
    assert outcome.status == 1 and "There is no model folder" in outcome.err
    assert [statuses(outcome)[name] for name in ("device", "model", "step")] == ["ok", "failed", "skipped"]


def test_a_mistake_in_the_flags_is_refused_before_any_check(cli):
    outcome = cli("doctor", "--set", "model.dtyp=float16")
    assert outcome.status == 2 and "Did you mean model.dtype?" in outcome.err and not outcome.out


def test_a_urls_password_and_signature_are_redacted():
    text = "no answer from https://me:p@ss@proxy.example/file?signature=abc today"
    assert redacted(text) == "no answer from https://proxy.example/file today"


def test_a_missed_update_is_found_even_below_a_runs_limit_on_the_gap(cli, family, monkeypatch):
    flags = ["--no-ray", "--model", family("Qwen3"), "--engine", "transformers", "--set", "model.dtype=bfloat16"]
    assert cli("doctor", *flags).status == 0
    monkeypatch.setattr("rlme.engines.transformers_engine.TransformersEngine.load", lambda *_: None)
    assert "The engine missed the update" in cli("doctor", *flags).out
