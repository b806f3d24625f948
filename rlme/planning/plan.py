"""A run's plan: all that can be read, checked and decided before any model loads.

Loading takes minutes, so every mistake that can be found without weights is found here.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from rlme.cluster.hardware import Hardware, asks_for_gpus, describe_hardware, joined_cluster
from rlme.cluster.head_start import head_start, slow_imports
from rlme.cluster.hosts import Host
from rlme.cluster.placement import Placement
from rlme.config import Config, Flags
from rlme.core import Engine, UserError
from rlme.data.dataset import fingerprint, load_splits, with_labelled_share
from rlme.data.pairs import Pair, read_pairs
from rlme.data.prompts import Prompts
from rlme.data.reference_checks import warn_of_doubtful_rows
from rlme.data.tokenizer import Tokenizer
from rlme.engines.choice import choose_engine
from rlme.models.architectures import length_to_serve
from rlme.planning.checks import announce_code, check_datasets_of_rewards, check_reward_settings
from rlme.planning.fitting import Workload, fit_workers
from rlme.planning.launch import Models, judges_to_place, load_models, with_builtin_model
from rlme.planning.model_notes import frozen_experts_note, starting_model_notes
from rlme.planning.python_arguments import PythonObjects
from rlme.planning.rewards import RunRewards, reward_context, start_rewards, with_second_judge
from rlme.planning.supervised import Supervision
from rlme.planning.tracking import Tracking
from rlme.planning.world import open_world, schemas_of
from rlme.reporting.terminal import Display
from rlme.rollout.sampler import Sampler
from rlme.rollout.world import World
from rlme.scoring.context import judging_length
from rlme.store.folder import START, RunFolder
from rlme.store.saved_weights import with_own_start


@dataclass(frozen=True, kw_only=True)
class Plan:
    config: Config  # with the engine, the precision and the rewards' defaults written in
    named_model: str  # as config.toml has it. On a resume, `config` may name the run's own copy instead
    recipe_name: str | None
    # The data.
    tokenizer: Tokenizer
    prompts: Prompts
    held_out: Prompts
    world: World | None  # the tools and the environment
    supervision: Supervision | None  # only in `rlme sft`
    pairs: list[Pair]  # the user's better and worse replies, for the audit
    max_length: int  # the most tokens that the policy's engine must hold for one sequence
    # What scores it, and who is told.
    rewards: RunRewards
    tracking: Tracking
    # Where it runs.
    hardware: Hardware
    engine_reason: str
    placement: Placement  # each job's config has numbers for the sizes that `config` leaves at auto
    spare_host: Host | None = None  # a process that was started early, for the learner

    @cached_property
    def inputs(self) -> dict[str, Any]:
        """What a resume must find unchanged, beside the settings: the rows, and options from Python."""
        inputs = {
            "data_fingerprint": fingerprint([*self.prompts.problems, *self.held_out.problems]),
            "python_options": self.rewards.context.object_options_as_json(),
        }
        if len(datasets := self.config.data.training_sets) > 1:
            inputs["data_weights"] = {dataset.name: dataset.weight for dataset in datasets}
        return inputs

    @property
    def config_to_save(self) -> Config:
        return self.config.changed({"model.name": self.named_model})

    def sampler(self, engine: Engine) -> Sampler:
        return Sampler(self.config, self.tokenizer, engine, self.world, self.max_length)

    def load_models(self, display: Display, run_folder: Path | None = None) -> AbstractContextManager[Models]:
        display.phase("load the models")
        self.tokenizer.make_missing_weights(display.say)
        return load_models(
            self.placement,
            self.rewards.context,
            on_ray=self.config.cluster.ray,
            on_cluster=self.hardware.is_cluster,
            spare_host=self.spare_host,
            start_folder=run_folder / START if run_folder else None,
        )


@contextmanager
def make_plan(
    config: Config,
    flags: Flags,
    objects: PythonObjects,
    display: Display,
    *,
    trains: bool = True,
    dry_run: bool = False,
    resumed: RunFolder | None = None,
    epochs: float | None = None,
    starts_early: bool = False,
) -> Iterator[Plan]:
    """Plan a run, or with `trains=False` only an audit. `epochs` takes the place of `steps` in `rlme sft`.

    A plan that will be carried out at once `starts_early`: the learner's process starts while it is made.
    The rewards stay started, and a cluster stays joined, until the `with` block ends.
    """
    config = with_second_judge(config)
    announce_code(config, display.say)
    check_reward_settings(config)  # before the slow imports
    check_datasets_of_rewards(config)
    tracking = Tracking([*config.log.to, *objects.callbacks])

    with joined_cluster(config) as is_cluster, ExitStack() as stack:
        # Counting the GPUs takes a slow import. It comes this early only to tell of a shortage first.
        hardware = describe_hardware(config, is_cluster, dry_run) if asks_for_gpus(config) else None
        if hardware and hardware.shortage:
            display.warn(f"{hardware.shortage} This dry run plans for the GPUs that it asks for.")

        problems, held_out_problems = load_splits(config, objects.data, objects.eval_data, display.warn)
        problems = with_labelled_share(problems, config.data.labelled_share)
        pairs = [] if resumed and "audit" in resumed.info else _read_pairs(config, objects, display)

        spare_host = stack.enter_context(head_start(config)) if starts_early and not is_cluster else None
        with slow_imports():
            hardware = hardware or describe_hardware(config, is_cluster, dry_run)
            config = with_builtin_model(config)
            named_model = config.model.name
            config = with_own_start(config, resumed.path) if resumed else config
            tokenizer = Tokenizer(config.model.name, config.model.trust_remote_code)
        tokenizer.architecture.check_trainable(tokenizer.name, tokenizer.model_config)
        config, engine_reason = choose_engine(
            config,
            hardware.gpus,
            model_config=tokenizer.model_config,
            trains=trains,
            has_bfloat16=hardware.has_bfloat16,
            assume_vllm=bool(hardware.shortage),
        )
        _check_parallelism(config, tokenizer, display)
        if trains and (note := frozen_experts_note(config, tokenizer.model_config)):
            display.warn(note)
        for note in starting_model_notes(config):
            display.warn(note)

        # In `rlme sft` a prompt needs room only for its own reply, which `Supervision` checks.
        prompt_config = config.changed({"rollout.max_tokens": 1}) if config.is_supervised else config
        world = stack.enter_context(open_world(prompt_config, objects, tokenizer, problems[0], display.warn))
        prompts = Prompts(problems, prompt_config, tokenizer, tools=schemas_of(world))
        held_out = Prompts(held_out_problems, prompt_config, tokenizer, tools=schemas_of(world), held_out=True)
        warn_of_doubtful_rows([prompts, held_out], display.warn)
        supervision = Supervision.of(prompts, held_out, display.warn) if config.is_supervised else None
        config = supervision.settings(config, epochs) if supervision else config
        if trains and config.learner.warmup_steps > config.steps:
            display.warn(f"The run ends at step {config.steps}, before its warm-up does. Lower learner.warmup_steps.")
        longest_prompt = max(prompts.longest, held_out.longest, world.prompt_tokens if world else 0)
        longest_episode = max(longest_prompt + config.episode_tokens, supervision.longest if supervision else 0)
        # The policy's engine may serve as the judge too.
        wanted_length = length_to_serve(tokenizer.model_config, longest_episode, judging_length(longest_episode))
        # The policy's engine holds that, or its model's context if less. Each judge does the same with its own.
        max_length = min(tokenizer.context_length, wanted_length)

        with closing(reward_context(config, problems, wanted_length, display)) as context:
            rewards = start_rewards(context, flags, objects, problems, held_out_problems, world, trains=trains)
            if pairs and trains and not (rewards.judges and config.audit.quick_prompts):
                display.warn("The pairs are not used, since no judge is audited before this run.")
            config = config.changed({"rewards": rewards.options})
            workload = Workload(
                config=supervision.sizes(config) if supervision else config,
                hardware=hardware,
                judges=judges_to_place(context),
                max_length=max_length,
                prompt_tokens=longest_prompt,
                task="train" if trains else "sample",
            )

            plan = Plan(
                config=config,
                named_model=named_model,
                recipe_name=flags.recipe_name,
                tokenizer=tokenizer,
                prompts=prompts,
                held_out=held_out,
                world=world,
                supervision=supervision,
                pairs=pairs,
                max_length=max_length,
                rewards=rewards,
                tracking=tracking,
                hardware=hardware,
                engine_reason=engine_reason,
                placement=fit_workers(workload, display.warn, dry_run),
                spare_host=spare_host,
            )
            for method in config.active_methods:
                method.check_plan(plan)
            yield plan


def _read_pairs(config: Config, objects: PythonObjects, display: Display) -> list[Pair]:
    if objects.pairs is not None:
        return read_pairs(objects.pairs, config.data, display.warn)
    if config.audit.pairs:
        return read_pairs(config.audit.pairs, config.data, display.warn)
    return []


def _check_parallelism(config: Config, tokenizer: Tokenizer, display: Display) -> None:
    heads = getattr(tokenizer.model_config.get_text_config(), "num_attention_heads", 0)
    if heads % config.rollout.tensor_parallel:
        raise UserError(f"rollout.tensor_parallel must divide the model's {heads} attention heads. Change it.")
    if config.learner.shard and config.learner.workers == 1:
        display.warn("learner.shard does nothing with one learner. Raise --learners.")
