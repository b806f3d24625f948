"""The plan of `rlme eval`: each model that it is given, with its prompts and measures for each dataset."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from rlme.cluster.hardware import Hardware
from rlme.cluster.placement import Placement
from rlme.config import Config, Flags
from rlme.config.schema import LATEST_RULES
from rlme.config.tables import lookup
from rlme.core import Problem, UserError
from rlme.core.names import BUILTIN, ENV_REWARD, FROM_PYTHON
from rlme.data.dataset import (
    fingerprint,
    indices_by_dataset,
    load_problems,
    load_splits,
    sample_in_order,
    warn_of_overlap,
    with_labelled_share,
)
from rlme.data.prompts import Prompts
from rlme.data.readers import Source
from rlme.data.reference_checks import warn_of_doubtful_rows
from rlme.data.tokenizer import Tokenizer
from rlme.engines.choice import choose_engine
from rlme.models.architectures import length_to_serve
from rlme.monitor.held_out import HeldOutSet
from rlme.planning.checks import announce_code
from rlme.planning.eval_settings import eval_config, model_to_open, trained_rewards_to_read
from rlme.planning.fitting import Workload, fit_workers
from rlme.planning.launch import judges_to_place, load_models, with_builtin_model
from rlme.planning.python_arguments import PythonObjects
from rlme.planning.rewards import check_env_reward
from rlme.planning.world import open_world, schemas_of
from rlme.reporting.terminal import Display
from rlme.rollout.sampler import Sampler
from rlme.scoring.context import RewardContext, judging_length
from rlme.scoring.measures import Measure, start_accuracy, start_monitors
from rlme.store.folder import run_folders
from rlme.store.saved_weights import SavedWeights, find_saved_weights

_OWN_HELD_OUT = "held-out rows"  # the dataset's name where none is given


class EvalModel:
    """One model to evaluate: a run's weights, or a plain model. Call `prepare`, and then `load`."""

    def __init__(
        self, name: str, saved: SavedWeights | None, template: SavedWeights | None, flags: Flags, display: Display
    ) -> None:
        """`saved` is None for a plain model. `template` is the run whose prompts and data it takes."""
        self.name = name
        self.saved = saved
        self.datasets: dict[str, HeldOutSet] = {}
        self._template = template
        self._display = display
        self._flags = replace(flags, values={**flags.values, "model.name": model_to_open(name, saved)})
        self._lora_rank = saved.config.model.lora_rank if saved else 0
        self.config = eval_config(self._flags, template, self._lora_rank)

    def prepare(
        self,
        sources: Mapping[str, Source],
        size: int | None,
        objects: PythonObjects,
        hardware: Hardware,
        resources: ExitStack,
    ) -> None:
        """Read and check the datasets, or with none the run's held-out rows. It loads no weights."""
        self.config = with_builtin_model(self.config)
        self._tokenizer = Tokenizer(self.config.model.name, self.config.model.trust_remote_code)
        if not self._template and self._tokenizer.exported_settings:
            self._flags = replace(self._flags, defaults=self._tokenizer.exported_settings)
            self.config = eval_config(self._flags, None, self._lora_rank)
        if sources and self._template:
            self.config = self.config.changed({"prompt.leak": ""})  # it tests a run's own held-out rows
        if sources and lookup(self._flags.to_table(), "data.rules") is None:
            self._flags = replace(self._flags, values={**self._flags.values, "data.rules": LATEST_RULES})
            self.config = self.config.changed({"data.rules": LATEST_RULES})  # so that runs of any age read them alike
        announce_code(self.config, self._display.say)

        problems_by_source = {name: self._load_dataset(source, size) for name, source in sources.items()}
        problems_by_source = problems_by_source or self._load_own_held_out()
        first_problem = next(iter(problems_by_source.values()))[0]
        self.world = resources.enter_context(
            open_world(self.config, objects, self._tokenizer, first_problem, self._display.warn)
        )
        prompts_by_source = {}
        for source, problems in problems_by_source.items():
            problems = sample_in_order(problems, size or len(problems), seed=0)
            prompts_by_source[source] = Prompts(
                problems, self.config, self._tokenizer, tools=schemas_of(self.world), held_out=True
            )
        self._longest_prompt = max(prompts.longest for prompts in prompts_by_source.values())
        self._longest_prompt = max(self._longest_prompt, self.world.prompt_tokens if self.world else 0)
        longest_episode = self._longest_prompt + self.config.episode_tokens

        judging_config = self.config
        if self._template:  # so that the judge `self` is the untrained model, and the same for all
            judging_config = self.config.changed({"model.name": self._template.config.model.name})
        context = RewardContext(judging_config, [], self._display.warn, engine_length=judging_length(longest_episode))
        self._context = resources.enter_context(closing(context))
        monitors = list(objects.monitors or self.config.monitor.rewards)
        if self.world and self.world.has_reward:
            monitors.append(ENV_REWARD)
        for source, prompts in prompts_by_source.items():
            self.datasets[source] = self._held_out_set(source, prompts, monitors)
        check_env_reward(self._context, self.world)

        self.config, self.engine_reason = choose_engine(
            self.config,
            hardware.gpus,
            model_config=self._tokenizer.model_config,
            trains=False,
            has_bfloat16=hardware.has_bfloat16,
        )
        self._place(self.config, hardware, self._display.warn)  # a model that cannot fit is refused before any loads

    @contextmanager
    def load(self, hardware: Hardware) -> Iterator[Sampler]:
        """Serve the model. Adapters stay apart, as in training: merged in 16 bits, they would be rounded."""
        self._display.phase("load the model")
        self._tokenizer.make_missing_weights(self._display.say)
        adapters = self.saved.read_weights() if self.saved and self._lora_rank else None
        placement = self._place(self.config, hardware, _ignore_warning)
        on_ray = self.config.cluster.ray
        with load_models(placement, self._context, on_ray=on_ray, on_cluster=hardware.is_cluster) as models:
            if adapters:
                models.engines.load(adapters)
            yield Sampler(self.config, self._tokenizer, models.engines, self.world, self._max_length)

    @property
    def _max_length(self) -> int:
        """The most tokens that the engine must hold for one sequence."""
        needed = self._longest_prompt + self.config.episode_tokens
        wanted = max(dataset.prompts.max_episode_tokens for dataset in self.datasets.values())
        if self.world:  # as much as in training, since an environment's other prompts may be longer
            wanted = max(wanted, judging_length(needed))
        return min(self._tokenizer.context_length, length_to_serve(self._tokenizer.model_config, needed, wanted))

    def _place(self, config: Config, hardware: Hardware, warn: Callable[[str], None]) -> Placement:
        most_prompts = max(len(dataset.prompts) for dataset in self.datasets.values())
        workload = Workload(
            config=config.changed({"eval.size": most_prompts}),  # what an engine gets at once
            hardware=hardware,
            judges=judges_to_place(self._context),
            max_length=self._max_length,
            prompt_tokens=self._longest_prompt,
            task="sample",
        )
        return fit_workers(workload, warn)

    def _held_out_set(self, source: str, prompts: Prompts, asked_monitors: Sequence[Any]) -> HeldOutSet:
        problems = prompts.problems
        warn = self._display.warn
        if not self.config.rollout.env:
            warn_of_overlap(self._training_problems, problems, lambda message: warn(f"{self.name}: {message}"))
        monitor_rewards: list[Any] = []
        for reward in [*asked_monitors, *(trained_rewards_to_read(self._template) if self._template else ())]:
            if reward not in monitor_rewards:
                monitor_rewards.append(reward)

        accuracy = start_accuracy(self._context, problems)
        monitors = start_monitors(self._context, monitor_rewards, problems)
        for name, monitor in monitors.items():
            if monitor.reward and monitor.reward.compares_replies:
                raise UserError(f"The monitor {name} compares with step 0's replies, which only training has. Drop it.")
        warn_of_doubtful_rows([prompts], warn)
        if not accuracy.reward and not monitors:
            warn(f"With no answers in {source}, only lengths are measured. For a judge's view, add --monitor judge.")
        majority_vote = Measure(self._context.reward("majority_vote"), needs_labels=False)
        return HeldOutSet(prompts, accuracy, monitors, majority_vote)

    @cached_property
    def _training_problems(self) -> list[Problem]:
        """The rows that it trained on, if they can be had without a download."""
        if not self.saved:
            return []
        if all(source.startswith(BUILTIN) or Path(source).is_absolute() for source in self.saved.config.data.sources):
            with suppress(UserError):
                problems, _ = load_splits(self.saved.config, None, None, _ignore_warning)
                return problems
        return []

    def _load_own_held_out(self) -> dict[str, list[Problem]]:
        """The run's held-out rows, apart for each dataset of a mix."""
        data = self.config.data
        if any(source.startswith(FROM_PYTHON) for source in data.sources):
            raise UserError(f"The rows of {self.name} were given from Python. Pass some as --data, or as `data=`.")
        problems, held_out = load_splits(self.config, None, None, _ignore_warning)
        if not held_out:
            raise UserError(f"{self.name} has no held-out rows. Pass --data.")

        if self._template:
            run = self._template.run
            all_problems = [*with_labelled_share(problems, data.labelled_share), *held_out]
            if fingerprint(all_problems) != run.info.get("data_fingerprint"):
                self._display.warn(
                    f"The data or its split has changed, so these are not the rows that {run.path} held out."
                )
        if self._template and self._template.config.is_supervised:  # a row's own opening was its reply there
            held_out = [replace(problem, opening="") for problem in held_out]
        return {
            name or _OWN_HELD_OUT: [held_out[index] for index in indices]
            for name, indices in indices_by_dataset(held_out).items()
        }

    def _load_dataset(self, source: Source, size: int | None) -> list[Problem]:
        def load(config: Config) -> list[Problem]:
            # The built-in task is endless, and makes as many rows as eval.size says.
            config = config.changed({"eval.size": size or Config().eval.size})
            return load_problems(source, config, self._display.warn, held_out=True)

        try:
            return load(self.config)
        except UserError:  # the columns that a run names need not be in another dataset
            with_usual_columns = eval_config(self._flags, self._template, self._lora_rank, with_columns=False)
            if with_usual_columns.data == self.config.data:
                raise
            return load(with_usual_columns)


def find_eval_models(arguments: Sequence[str], flags: Flags, display: Display) -> list[EvalModel]:
    """A plain model is prompted as the first run beside it is, unless a setup says how."""
    names = []
    for argument in arguments:
        names += [str(folder) for folder in run_folders(argument)] or [argument]  # a folder of runs is each of them
    weights_by_name = {name: find_saved_weights(name) for name in names}
    runs = [saved for saved in weights_by_name.values() if saved]
    if flags.setup and len(runs) == len(weights_by_name):
        raise UserError("A run is evaluated with its own settings. Drop --setup, and change any of them with --set.")

    first_run = runs[0] if runs and not flags.setup else None
    return [EvalModel(name, saved, saved or first_run, flags, display) for name, saved in weights_by_name.items()]


def warn_if_incomparable(models: Sequence[EvalModel], display: Display) -> None:
    for source in models[0].datasets:
        fingerprints = {
            fingerprint(model.datasets[source].prompts.problems) for model in models if source in model.datasets
        }
        if len(fingerprints) > 1 or any(source not in model.datasets for model in models):
            display.warn(f"The models meet different problems in {source}. To compare them, give one file as --data.")
    if len({model.config.rollout.max_tokens for model in models}) > 1:
        display.warn("The models have different caps on a reply's tokens. To give them one, pass --max-tokens.")
    if not any(model.config.is_interactive for model in models):
        return
    for key in ("tools", "env", "max_turns", "result_tokens", "episode_tokens"):
        if len({str(getattr(model.config.rollout, key)) for model in models}) > 1:
            display.warn(f"The models differ in rollout.{key}, so they do not play alike. Give all one, with --set.")


def _ignore_warning(message: str) -> None:
    """For warnings that were given before: by the run when it first read its data, or by `prepare`."""
