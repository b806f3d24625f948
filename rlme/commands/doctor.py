"""`rlme doctor`: tries this machine, from its packages to a real update, and prints what a bug report needs.

Each check imports what it tries, so that a broken library is one failed check and not a traceback.
"""

import io
import json
import platform
import shutil
import tempfile
import traceback
from collections.abc import Callable, Iterator
from contextlib import closing, redirect_stdout
from dataclasses import asdict, dataclass, replace
from importlib.metadata import PackageNotFoundError, requires, version
from pathlib import Path
from typing import Any, Literal

import psutil
from packaging.requirements import Requirement

from rlme.cluster.private_ray import private_ray, temporary_environment
from rlme.config import Flags, resolve
from rlme.core import RlmeError, first_line
from rlme.core.redaction import redacted
from rlme.reporting.printer import Printer

_REPORTED_PACKAGES = ("rlme", "torch", "transformers", "peft", "ray", "vllm")
# Libraries would otherwise leave their caches in the home folder.
_CACHE_VARIABLES = ("MPLCONFIGDIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "VLLM_CACHE_ROOT")
_REINSTALL = "Install rlme again, in a new virtual environment."
_STYLES = {"warning": "yellow", "failed": "red"}
_LARGEST_PRODUCT_ERROR = 0.02  # relative; bfloat16's rounding gives about 0.003
# Open questions, so that even a well-trained model's replies differ, and there is a gradient.
_QUESTIONS = ("Invent a name for a cat.", "Begin a story.", "Name any three things.", "Make up a proverb.")
_TRIAL_RUN = {
    "reward": "random",
    "rollout.prompts": len(_QUESTIONS),
    "rollout.samples": 4,
    "rollout.max_tokens": 16,
    "eval.size": 0,
    "cluster.address": "local",
}
# No --set changes these. The second step samples from the updated weights, and the KL measures how far they moved.
_FIXED_ASSIGNMENTS = ("steps=2", "learner.kl=0.001")


@dataclass(frozen=True)
class Finding:
    """What one check found. Where that is a fault, `fix` says what to do about it, unless `detail` does."""

    status: Literal["ok", "warning", "failed", "skipped"]
    detail: str
    fix: str = ""


def doctor(flags: Flags) -> dict[str, Any]:
    """Print each finding as it is made, and return them all."""
    printer = Printer()
    findings = {}
    with tempfile.TemporaryDirectory(prefix="rlme-doctor-") as folder:
        checkup = Checkup(flags, Path(folder))
        printer.say("Trying this machine. For a bug report, paste all that follows.\n")
        caches = {name: str(Path(folder, name.lower())) for name in _CACHE_VARIABLES}
        with temporary_environment(caches | {"TMPDIR": folder}):  # a worker that is killed leaves its files
            for name, finding in checkup.run():
                findings[name] = asdict(finding)
                printer.say(f"{name:<11}{finding.status:<9}{finding.detail}", _STYLES.get(finding.status, ""))
                if finding.fix:
                    printer.say(f"{'':<11}{'fix':<9}{finding.fix}")

    failures = [name for name, finding in findings.items() if finding["status"] == "failed"]
    printer.say(f"\nFailed: {', '.join(failures)}." if failures else "\nThis machine can train.")
    return {"ok": not failures, "checks": findings}


class Checkup:
    """The checks, in their order. They keep all their files in `folder`."""

    def __init__(self, flags: Flags, folder: Path) -> None:
        self.folder = folder
        self.random_model = folder / "model"
        self.rows = folder / "rows.jsonl"
        self.has_own_model = bool(flags.to_table().get("model", {}).get("name"))
        values = _TRIAL_RUN | {
            "model.name": str(self.random_model),
            "data.train": str(self.rows),
            # Far above the usual rate, so that an engine that kept its old weights would show a gap.
            "learner.learning_rate": 1e-3 if self.has_own_model else 1e-2,
        }
        given_values = {key: value for key, value in flags.values.items() if value is not None}
        self.flags = replace(flags, values=values | given_values, assignments=[*flags.assignments, *_FIXED_ASSIGNMENTS])
        self.config = resolve(self.flags)  # a mistake in the flags is refused before any check
        self.failed: set[str] = set()

    def run(self) -> Iterator[tuple[str, Finding]]:
        # Each check, with the fix for an error that it did not expect.
        checks: dict[str, tuple[Callable[[], Finding], str]] = {
            "system": (self._system, _REINSTALL),
            "versions": (self._versions, _REINSTALL),
            "device": (self._device, "Install a build of torch that suits this machine and its GPU's driver."),
            "model": (self._model, _REINSTALL),
            "precision": (self._precision, "Pass --set model.dtype=float32."),
            "ray": (self._ray, "Train with --no-ray, and report this."),
            "engine": (self._engine, "Try --engine transformers."),
            "step": (self._step, "Try --engine transformers, --no-ray or --set model.dtype=float32, and report this."),
        }
        for name, (check, fix) in checks.items():
            try:
                with redirect_stdout(io.StringIO()):  # a run's own progress
                    finding = check()
            except RlmeError as error:
                finding = Finding("failed", str(error))
            except Exception as error:
                finding = Finding(
                    "failed", _describe_error(error), _REINSTALL if isinstance(error, ImportError) else fix
                )
            if finding.status == "failed":
                self.failed.add(name)
            yield name, replace(finding, detail=self._shareable(finding.detail))

    def _shareable(self, text: str) -> str:
        model = Path(self.config.model.name)
        if model.is_absolute():
            text = text.replace(str(model), model.name)
        return redacted(text.replace(str(self.folder), "(a temporary folder)"))

    def _system(self) -> Finding:
        memory = psutil.virtual_memory().total / 1e9
        hardware = f"{psutil.cpu_count()} cores, {memory:.0f} GB"
        return Finding("ok", f"{platform.platform()}, Python {platform.python_version()}, {hardware}")

    def _versions(self) -> Finding:
        """Other versions than rlme asks for may well work, which the later checks show."""
        installed = [f"{name} {number}" for name in _REPORTED_PACKAGES if (number := _installed_version(name))]
        unmet = []
        for requirement in map(Requirement, requires("rlme") or []):
            number = _installed_version(requirement.name)
            is_needed = not requirement.marker or (requirement.name == "vllm" and number)
            if is_needed and not (number and requirement.specifier.contains(number, prereleases=True)):
                unmet.append(f"{requirement.name}{requirement.specifier} ({number or 'missing'})")
        if unmet:
            return Finding("warning", ", ".join(installed), f"Install what rlme is tested with: {', '.join(unmet)}.")
        return Finding("ok", ", ".join(installed))

    def _device(self) -> Finding:
        import torch

        from rlme.models.devices import device_for

        device = device_for(self.config)
        torch.ones(1, device=device).sum().item()  # fails where torch has no kernels for this card
        if device.type == "cuda":
            card = torch.cuda.get_device_properties(0)
            return Finding(
                "ok",
                f"{torch.cuda.device_count()} x {card.name}, {card.total_memory / 1e9:.0f} GB, "
                f"compute capability {card.major}.{card.minor}, CUDA {torch.version.cuda}",
            )
        if device.type == "mps":
            return Finding("ok", "Apple's GPU (MPS)")
        if not shutil.which("nvidia-smi"):
            return Finding("ok", "the CPU; there is no GPU")
        if torch.version.cuda:
            fix = f"Check CUDA_VISIBLE_DEVICES, and that `nvidia-smi` shows CUDA {torch.version.cuda} or later."
        else:
            fix = "This torch is built for the CPU alone. Install a CUDA build."
        return Finding("warning", "the CPU; NVIDIA's driver is installed, but torch sees no GPU", fix)

    def _precision(self) -> Finding:
        if self.failed & {"device", "model"}:
            return Finding("skipped", "it needs a device and a model")
        import torch

        from rlme.models.devices import compute_dtype, device_for
        from rlme.planning.launch import with_builtin_model

        dtype = compute_dtype(with_builtin_model(self.config).model)
        matrix = torch.randn(256, 256, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
        exact = matrix @ matrix
        rounded = matrix.to(dtype).to(device_for(self.config))
        error = (((rounded @ rounded).cpu() - exact).norm() / exact.norm()).item()
        detail = f"{str(dtype).removeprefix('torch.')}; a matrix product is off by {error:.1g} of its size"
        if error < _LARGEST_PRODUCT_ERROR:
            return Finding("ok", detail)
        return Finding("failed", detail, "Update the GPU's driver, or pass --set model.dtype=float32.")

    def _ray(self) -> Finding:
        if not self.config.cluster.ray:
            return Finding("skipped", "Ray is turned off")
        with private_ray():
            return Finding("ok", "it starts and stops")

    def _model(self) -> Finding:
        from rlme.data.tokenizer import Tokenizer
        from rlme.models.random_model import save_random_model
        from rlme.planning.launch import with_builtin_model

        if not self.has_own_model:
            save_random_model(self.random_model)
            return Finding("ok", "a tiny Qwen3 with random weights")
        model = with_builtin_model(self.config).model
        model_type = Tokenizer(model.name, model.trust_remote_code).model_config.model_type
        return Finding("ok", f"{self.config.model.name} ({model_type})")

    def _engine(self) -> Finding:
        """Plans the trial run, which also refuses a model that does not fit the device."""
        if "model" in self.failed:
            return Finding("skipped", "it needs a model")
        from rlme.planning.plan import make_plan
        from rlme.planning.python_arguments import PythonObjects
        from rlme.reporting.terminal import Display

        self.rows.write_text("\n".join(json.dumps({"question": question}) for question in _QUESTIONS))
        with closing(Display()) as display, make_plan(self.config, self.flags, PythonObjects(), display) as plan:
            return Finding("ok", f"{plan.config.rollout.engine} ({plan.engine_reason})")

    def _step(self) -> Finding:
        """An ordinary run, which stops by itself where the engine's log-probs are too far from the learner's."""
        if self.failed & {"model", "engine"}:
            return Finding("skipped", "it needs a model and an engine")
        from rlme.commands.train import train_from_flags
        from rlme.planning.python_arguments import PythonObjects

        flags = self.flags
        if "ray" in self.failed:
            flags = replace(flags, assignments=[*flags.assignments, "cluster.ray=false"])
        run = train_from_flags(flags, PythonObjects(), out=self.folder / "run")
        assert run is not None

        before, after = run.metrics
        if not before["grad_norm"] or not after["kl"]:
            return Finding("failed", "the update did not change the model", "Drop any --set, or else report this.")
        detail = (
            f"an update moved the model by a KL of {after['kl']:.2g}; "
            f"the engine's gap to the learner was {before['logprob_gap']:.1g} before it "
            f"and {after['logprob_gap']:.1g} after"
        )
        # In 16 bits a run's own limit is too wide to notice one update that did not arrive.
        gap_if_stale = (2 * after["kl"]) ** 0.5
        if after["logprob_gap"] > max(gap_if_stale / 2, 2 * before["logprob_gap"]):
            return Finding("failed", detail, "The engine missed the update. Try the other --engine, and report this.")
        return Finding("ok", detail)


def _installed_version(package: str) -> str:
    """Its version, or "" if it is not installed."""
    try:
        return version(package)
    except PackageNotFoundError:
        return ""


def _describe_error(error: Exception) -> str:
    """The error's first line, and where it was raised."""
    if cause := getattr(error, "cause", None):  # Ray wraps an error that a worker raised
        return first_line(cause)
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{first_line(error)} ({Path(frame.filename).name}, line {frame.lineno})"
