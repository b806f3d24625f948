"""What must be as it was for a run to go on."""

from rlme.api.plan import Plan
from rlme.config import Config, general_config
from rlme.config.changes import essential
from rlme.core import UserError
from rlme.runs.checkpoints import list_checkpoints, read_state
from rlme.runs.folder import Run


def check_same_settings(earlier: Run, config: Config) -> None:
    before, now = (essential(own.model_dump()) for own in (general_config(earlier.config), config))
    if changed := [key for key in before | now if before.get(key) != now.get(key)]:
        listed = "; ".join(f"{key} was {before.get(key)!r} and is {now.get(key)!r}" for key in changed)
        raise UserError(f"A resumed run keeps its settings, but {listed}. Drop the change, or start a new run.")
    checkpoints = list_checkpoints(earlier.path)
    if checkpoints and (done := read_state(checkpoints[-1])["step"]) > config.steps:
        raise UserError(f"This run has done {done} steps already. Give --steps of {done} or more.")


def check_same_inputs(earlier: Run, plan: Plan) -> None:
    before, now = earlier.info, plan.inputs
    if now["python_options"] != before.get("python_options"):
        raise UserError(
            f"A resumed run keeps its reward, whose options were {before.get('python_options')}. Pass those, "
            "or start a new run."
        )
    if now["data_fingerprint"] != before.get("data_fingerprint"):
        sources = " or ".join(filter(None, (plan.config.data.train, plan.config.data.eval)))
        raise UserError(f"The data ({sources}) changed since this run began. Restore it, or start a new run.")
