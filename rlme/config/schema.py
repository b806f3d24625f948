"""Every setting, with its general default and its one description.

docs/settings.md is written from this file. A method's own section is added by its plugin.
"""

import datetime
import re
from importlib.metadata import entry_points
from string import Template
from typing import Annotated, Any, Literal, Self

import tomli_w
from pydantic import BeforeValidator, Field, FiniteFloat, JsonValue, create_model, field_validator, model_validator
from pydantic.fields import FieldInfo

from rlme.config.datasets import Dataset, read_datasets
from rlme.core import RlmeError, UserError
from rlme.core.names import METHOD_GROUP
from rlme.core.settings import Method, Section

METHODS: dict[str, type[Method]] = {plugin.name: plugin.load() for plugin in entry_points(group=METHOD_GROUP)}
if not METHODS:  # the code is newer than its installed metadata, as after a `git pull`
    raise RlmeError("This install of rlme is out of date. Run `make setup`, or `pip install` it again.")


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


Share = Annotated[float, Field(ge=0, lt=1)]
AutoCount = Literal["auto"] | Annotated[int, Field(ge=1)]
Names = Annotated[list[str], BeforeValidator(_as_list)]

_HEADING_TOKENS = 64  # that a chat template may put around a turn
_SECRET_HEADER = re.compile(r"key\b|token\b|secret|\bauth(?:orization)?\b", re.IGNORECASE)

LATEST_RULES = 3  # raise it with any change that makes other problems of rows that loaded before
_FIRST_DATA_SETTINGS = {
    "train", "eval", "seed", "question_column", "context_column", "answer_column", "system_column", "labelled_share",
}  # fmt: skip


class ModelConfig(Section):
    name: str = Field("", description="The policy: a hub name, or the folder of a model, a run or a PEFT adapter.")
    lora_rank: int = Field(
        16, ge=0, description="Rank of the LoRA adapters on all linear layers; 0 trains all weights."
    )
    lora_alpha: float = Field(32, gt=0, description="An adapter's output is scaled by `lora_alpha / lora_rank`.")
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = Field(
        "auto",
        description="Precision of compute; `auto` [suits the device](gpus.md#precision). Trained weights are float32.",
    )
    quantize: Literal["none", "4bit", "8bit"] = Field(
        "none", description="Hold the frozen weights in [fewer bits](gpus.md#quantized-weights), under LoRA."
    )
    trust_remote_code: bool = Field(
        False, description="Run code that comes with a model. A file alone cannot turn it on."
    )
    gpu_needed: str = Field(
        "", description="The GPU that this model needs, in words, for a machine with none. Another model clears it."
    )

    @field_validator("quantize", mode="before")
    @classmethod
    def _usual_spellings(cls, value: Any) -> Any:
        spellings = {"4": "4bit", "4-bit": "4bit", "nf4": "4bit", "8": "8bit", "8-bit": "8bit", "int8": "8bit"}
        return spellings.get(str(value), value)


class DataConfig(Section):
    train: str | list[str] = Field(
        "builtin:lookup",
        description="Training rows: a file, a hub name or `builtin:lookup`; or [a mix](data.md#mixing-datasets).",
    )
    eval: str | list[str] = Field("", description="Held-out rows. Where empty, they are split off the training rows.")
    seed: int = Field(0, description="Seed of the held-out split and of the built-in task, apart from the run's seed.")
    question_column: str = Field("", description="The column with the question, where it has no usual name.")
    context_column: str = Field("", description="The column with the text that the question is about, or `none`.")
    answer_column: str = Field(
        "", description="The column with the reference answer, or `none`; `a.b` is a field inside one."
    )
    system_column: str = Field("", description="The column with a row's own system turn, or `none`.")
    choices_column: str = Field(
        "", description="The column with a multiple choice's options, several parted by commas, or `none`."
    )
    answer_form: Literal["auto", "letter", "text", "index_from_0", "index_from_1"] = Field(
        "auto", description="How an answer names the right option; `auto` is the one form that fits every row."
    )
    labelled_share: Share = Field(0.0, description="Rows with labels are repeated until they are this share of all.")
    rules: int = Field(
        LATEST_RULES,
        ge=1,
        le=LATEST_RULES,
        description="The version of the rules that read columns and hold rows out. A saved run keeps its own.",
    )

    @property
    def training_sets(self) -> list[Dataset]:
        return read_datasets(self.train)

    @property
    def held_out_sets(self) -> list[Dataset]:
        """Where they are as many as the training sets, each goes by the name of the one in its place."""
        datasets = read_datasets(self.eval)
        if len(datasets) != len(self.training_sets):
            return datasets
        return [
            held_out._replace(name=training.name)
            for held_out, training in zip(datasets, self.training_sets, strict=True)
        ]

    @property
    def sources(self) -> list[str]:
        return [dataset.source for dataset in (*self.training_sets, *self.held_out_sets)]

    @model_validator(mode="after")
    def _check_datasets(self) -> Self:
        if not self.training_sets:
            raise UserError("data.train is empty. Pass --data.")
        for dataset in self.held_out_sets:
            if dataset.weight != 1:
                raise UserError(f"Held-out rows have no weight. Give {dataset.source} without one.")
        return self

    @model_validator(mode="before")
    @classmethod
    def _saved_without_rules_had_the_first(cls, values: Any) -> Any:
        """A run's config.toml states every setting of its release, which is how it is told from a recipe."""
        if isinstance(values, dict) and values.keys() >= _FIRST_DATA_SETTINGS:
            return {"rules": 1} | values
        return values


class PromptConfig(Section):
    template: str = Field(
        "{% if context %}{{ context }}\n{% endif %}{{ question }}",
        description="Jinja template of the user's turn, over `question`, `context` and `row`.",
    )
    chat: bool = Field(True, description="Use the model's chat template, where it has one.")
    verbatim: bool = Field(
        False, description="Take each prompt as it is, where the data holds a chat template already."
    )
    system: str = Field(
        "default",
        description="The system turn of rows that have none. `default` is the chat template's; empty is none.",
    )
    opening: str = Field("", description="Text that the reply is begun with. It is part of the prompt.")
    leak: str = Field(
        "", description="A last line that leaks `{{ answer }}`: the right one in training, a wrong one when held out."
    )
    thinking: bool = Field(False, description="Turn on the thinking mode of chat templates that have one.")
    date: str = Field(
        "", description="The day, as 2026-01-31, for chat templates that print one. Empty is the run's first day."
    )

    @field_validator("date", mode="before")
    @classmethod
    def _day_to_text(cls, value: Any) -> str:
        """TOML reads a bare 2026-01-31 as a date, and a quoted one as text."""
        try:
            return "" if value == "" else datetime.date.fromisoformat(str(value)).isoformat()
        except ValueError:
            raise ValueError("it should be a day, such as 2026-01-31") from None


class RolloutConfig(Section):
    engine: Literal["auto", "vllm", "transformers"] = Field(
        "auto", description="`auto` is vLLM where it is installed and has a GPU."
    )
    workers: int = Field(1, ge=1, description="Engines that share a step's prompts.")
    tensor_parallel: int = Field(1, ge=1, description="GPUs, on one machine, that each vLLM engine is split over.")
    overlap: int = Field(
        0, ge=0, le=8, description="Steps that sampling runs ahead of the update, from weights so many versions old."
    )
    resample: int = Field(0, ge=0, description="The most rounds, in a step, of new prompts in place of flat groups.")
    prompts: int = Field(8, ge=1, description="Prompts in a step; in `rlme sft`, the batch size.")
    samples: int = Field(8, ge=2, description="Replies drawn for each prompt.")
    max_tokens: int = Field(512, ge=1, description="The most tokens in a reply.")
    tools: Names = Field([], description="Functions that the model may [call](agents.md), as `file.py:function`.")
    env: str = Field("", description="The [environment](agents.md#an-environment), as `file.py:Class`.")
    max_turns: int = Field(8, ge=1, description="The most replies in an episode with tools or an environment.")
    result_tokens: int = Field(1024, ge=1, description="A longer result of a tool, or turn of an environment, is cut.")
    episode_tokens: AutoCount = Field(
        "auto",
        description="The most tokens after an episode's prompt; `auto` is 4,096, or two replies if that is more.",
    )
    episodes_at_once: int = Field(
        256, ge=1, description="The most episodes, and so environments, that are open at once."
    )
    tool_timeout: float = Field(
        60, gt=0, le=86400, description="Seconds to wait for one call of a tool or of an environment's method."
    )
    stop: list[Annotated[str, Field(min_length=1)]] = Field(
        [], description="Texts that end a reply, beside the model's end token and the end of its turn."
    )
    temperature: float = Field(1.0, gt=0, description="Sampling temperature; the learner uses the same.")
    top_p: float = Field(
        1.0, gt=0, le=1, description="Draw from the likeliest tokens that together have this probability; 1 is all."
    )
    top_k: int = Field(0, ge=0, description="Draw from this many of the likeliest tokens; 0 is all.")
    batch_tokens: AutoCount = Field(
        "auto", description="Tokens of KV cache that the transformers engine fills at once; `auto` suits the device."
    )
    max_sequences: AutoCount = Field(
        "auto", description="Replies that vLLM decodes at once (its `max_num_seqs`); `auto` suits the card."
    )
    gpu_memory: Literal["auto"] | Annotated[float, Field(gt=0, le=1)] = Field(
        "auto",
        description="Share of a GPU that vLLM takes; `auto` is worked out from the card and the models on it.",
    )
    max_logprob_gap: Literal["auto"] | Annotated[float, Field(gt=0)] = Field(
        "auto", description="A larger `logprob_gap` stops the run; `auto` is 0.01 in float32, and otherwise 0.15."
    )

    @field_validator("overlap", mode="before")
    @classmethod
    def _true_is_one_step(cls, value: Any) -> Any:
        return int(value) if isinstance(value, bool) else value

    @field_validator("top_k")
    @classmethod
    def _leaves_a_choice(cls, value: int) -> int:
        if value == 1:
            raise ValueError("with one token to draw, all replies are equal and teach nothing; give 2 or more, or 0")
        return value

    @field_validator("stop", mode="before")
    @classmethod
    def _one_text_is_a_list(cls, value: Any) -> Any:
        return value if isinstance(value, list | tuple) else [value]


class LearnerConfig(Section):
    workers: int = Field(1, ge=1, description="Learners that share a step's samples, and add up their gradients.")
    shard: bool = Field(False, description="Split the weights and the optimiser's state over the learners, by FSDP2.")
    recompute: bool = Field(False, description="Gradient checkpointing: less memory, for a second forward pass.")
    learning_rate: Literal["auto"] | Annotated[float, Field(ge=0)] = Field(
        "auto", description="AdamW's rate; `auto` is 3e-4 with LoRA, and without it 2e-6 (2e-5 in `rlme sft`)."
    )
    warmup_steps: int = Field(0, ge=0, description="Steps over which the rate rises linearly.")
    schedule: Literal["constant", "linear", "cosine"] = Field(
        "constant", description="After the warm-up the rate stays, or [falls](training.md#the-learning-rate) towards 0."
    )
    betas: tuple[Share, Share] = Field((0.9, 0.95), description="AdamW's betas.")
    epsilon: float = Field(1e-15, gt=0, description="AdamW's epsilon. Tiny, since a judge's advantages can be.")
    weight_decay: float = Field(0.0, ge=0, description="AdamW's weight decay.")
    max_grad_norm: float = Field(1.0, ge=0, description="The gradient is clipped to this norm; 0 turns that off.")
    advantage: Literal["centred", "standardised", "leave_one_out"] = Field(
        "centred", description="How a reward is compared with its group's."
    )
    objective: Literal["cispo", "ppo"] = Field("cispo", description="The policy-gradient surrogate.")
    ratio: Literal["sequence", "token"] = Field(
        "sequence", description="One probability ratio for a reply (the geometric mean), or one for each token."
    )
    aggregation: Literal["token_mean", "sequence_mean", "constant"] = Field(
        "token_mean", description="Divide by the batch's tokens, by each reply's own, or by `rollout.max_tokens`."
    )
    clip_low: Share = Field(0.2, description="PPO's lower bound on the ratio is 1 minus this.")
    clip_high: float = Field(0.2, ge=0, description="PPO's upper bound on the ratio is 1 plus this.")
    ratio_cap: float = Field(5.0, gt=0, description="CISPO's cap on the ratio.")
    kl: float = Field(
        0.0, ge=0, description="Weight of the KL divergence from the initial model; 0.1 with `--question`."
    )
    entropy_bonus: float = Field(
        0.0, ge=0, description="Weight of the policy's mean entropy for a token, which is subtracted from the loss."
    )
    sampler_cap: float = Field(
        2.0, ge=0, description="Cap on a token's learner-to-engine probability ratio; 0 turns the correction off."
    )
    epochs: int = Field(1, ge=1, description="Passes over a step's samples.")
    minibatches: int = Field(1, ge=1, description="Updates in each pass.")
    micro_batch_tokens: AutoCount = Field(
        "auto", description="Tokens in one forward pass; `auto` suits the device. Changes memory, not results."
    )
    share_prefixes: bool = Field(True, description="Compute shared tokens once, where the architecture allows it.")


class EvalConfig(Section):
    every: int = Field(10, ge=0, description="Steps between held-out evaluations; 0 leaves the first and the last.")
    size: int = Field(200, ge=0, description="The most held-out rows, of each dataset; 0 turns evaluation off.")
    measure: str = Field(
        "auto", description="The reward that is accuracy, or `none`; `auto` is `verifiable`, or `exact_match` for text."
    )
    on_task: Literal["auto"] | bool = Field(
        "auto",
        description="Measure whether replies fit their prompts; `auto` does with a question of your own or no labels.",
    )


class JudgingConfig(Section):
    engine: Literal["auto", "vllm", "transformers"] = Field(
        "auto", description="What runs a causal judge that has a worker of its own; `auto` is the policy's engine."
    )
    chat: bool = Field(True, description="Put a judge's prompt in its model's chat template, where it has one.")
    key_variable: str = Field(
        "OPENAI_API_KEY", description="The name of the environment variable that holds an endpoint's key."
    )
    timeout: float = Field(60, gt=0, description="Seconds to wait for an endpoint's answer.")
    retries: int = Field(
        10, ge=0, description="Further tries after an endpoint's passing fault. Ten take at least four minutes."
    )
    concurrency: int = Field(16, ge=1, description="Requests to an endpoint at one time.")
    body: dict[str, JsonValue] = Field(
        {}, description="Fields to add to each request or to change in it, such as `reasoning_effort`."
    )
    headers: dict[str, str] = Field(
        {}, description="Headers for each request. `$NAME` in a value is read from the environment."
    )
    request_limit: int = Field(0, ge=0, description="The run stops at this many requests to endpoints; 0 is no limit.")
    token_limit: int = Field(0, ge=0, description="The same for their tokens, in and out together.")

    @model_validator(mode="after")
    def _check_request_fields(self) -> Self:
        for field in self.body.keys() & {"model", "messages", "stream"}:
            raise UserError(f"judging.body cannot set `{field}`, which rlme fills in itself. Remove it.")
        for name, value in self.headers.items():
            if _SECRET_HEADER.search(name) and not Template(value).get_identifiers():
                raise UserError(
                    f"judging.headers is saved in the run folder, so {name} cannot hold a secret. "
                    "Put it in an environment variable, and give the header as '$NAME'."
                )
        return self


class AuditConfig(Section):
    prompts: int = Field(48, ge=0, description="Training prompts that `rlme audit` samples; 0 leaves only the pairs.")
    best_of: int = Field(
        16, ge=0, description="The most replies from which `rlme audit` has the judge pick its favourite; 0 is none."
    )
    quick_prompts: int = Field(12, ge=0, description="Prompts of the audit before training; 0 turns that off.")
    pairs: str = Field("", description="A file of better and worse replies, in TRL's layout or in LLMBar's.")


class MonitorConfig(Section):
    rewards: Names = Field([], description="Rewards that score the held-out replies, and are never trained on.")
    judge: str = Field("", description="A second judge's model, as a monitor. It is asked what the first is asked.")
    stop: bool = Field(False, description="Stop the run at an alarm.")
    keep_best: bool = Field(True, description="Keep, in `best/`, the weights with the best held-out reading.")


class LogConfig(Section):
    to: Names = Field([], description="Where else the metrics go: `tensorboard`, `wandb`, or `file.py:function`.")
    project: str = Field("rlme", description="The project in Weights & Biases.")


class CheckpointConfig(Section):
    every: int = Field(10, ge=0, description="Steps between checkpoints; 0 leaves only the last.")
    keep: int = Field(2, ge=1, description="How many of the newest checkpoints stay.")


class ClusterConfig(Section):
    ray: bool = Field(True, description="Run the models as Ray actors; false runs them in this process.")
    address: str = Field("", description="A Ray cluster to join: `HOST:PORT` or `auto`. Empty starts a private one.")
    gpus: AutoCount = Field(
        "auto", description="The most GPUs to use, which must exist; `auto` is all that the machine or cluster has."
    )
    mps: bool = Field(True, description="Use Apple's GPU where there is one; false keeps a Mac's run on its CPU.")
    timeout: float = Field(3600, gt=0, description="Seconds to wait for any one call on a worker or a reward.")
    restarts: int = Field(2, ge=0, description="Times that a dead worker is replaced for one piece of work.")


def _with_method_sections(config_class: Any) -> Any:
    """A class decorator that adds a section for each method, under the name of its plugin."""
    sections: dict[str, Any] = {name: (method, Field(default_factory=method)) for name, method in METHODS.items()}
    return create_model(config_class.__name__, __base__=config_class, __module__=__name__, **sections)


@_with_method_sections
class Config(Section):
    """All the settings of a run. `config.rollout.samples` is what users call `rollout.samples`."""

    steps: int = Field(100, ge=1, description="Rounds of sampling and updating.")
    seed: int = Field(0, description="Seed of the prompts' order, the samples and the adapters.")
    reward: dict[str, FiniteFloat] = Field(
        {"judge": 1.0}, description="A reward's name, a list of names, or a table of names and weights."
    )
    standardise_rewards: Literal["none", "group", "batch"] = Field(
        "none", description="Bring each reward to mean 0 and deviation 1 over this, before they are added."
    )
    model: ModelConfig = Field(default_factory=ModelConfig)
    data: DataConfig = Field(default_factory=DataConfig)
    prompt: PromptConfig = Field(default_factory=PromptConfig)
    rollout: RolloutConfig = Field(default_factory=RolloutConfig)
    learner: LearnerConfig = Field(default_factory=LearnerConfig)
    eval: EvalConfig = Field(default_factory=EvalConfig)
    judging: JudgingConfig = Field(default_factory=JudgingConfig)
    audit: AuditConfig = Field(default_factory=AuditConfig)
    monitor: MonitorConfig = Field(default_factory=MonitorConfig)
    log: LogConfig = Field(default_factory=LogConfig)
    checkpoint: CheckpointConfig = Field(default_factory=CheckpointConfig)
    cluster: ClusterConfig = Field(default_factory=ClusterConfig)
    rewards: dict[str, dict[str, Any]] = Field({}, description="Each reward's own settings, under its name.")

    @property
    def is_supervised(self) -> bool:
        """A run of `rlme sft` has no reward."""
        return not self.reward

    @property
    def is_interactive(self) -> bool:
        """Whether an episode can have several turns."""
        return bool(self.rollout.tools or self.rollout.env)

    @property
    def episode_tokens(self) -> int:
        """The most tokens that can follow a prompt: a reply, or all of an episode's replies and the answers to them."""
        rollout = self.rollout
        if not self.is_interactive:
            return rollout.max_tokens
        if rollout.episode_tokens != "auto":
            return rollout.episode_tokens
        all_turns = rollout.max_turns * (rollout.max_tokens + rollout.result_tokens + _HEADING_TOKENS)
        return min(all_turns, max(4096, 2 * rollout.max_tokens))

    @property
    def active_methods(self) -> list[Method]:
        """The methods that these settings turn on."""
        methods: list[Method] = [getattr(self, name) for name in METHODS]
        return [method for method in methods if method.is_on]

    @property
    def learning_rate(self) -> float:
        """`learner.learning_rate`, with `auto` worked out."""
        if self.learner.learning_rate != "auto":
            return self.learner.learning_rate
        if self.model.lora_rank:
            return 3e-4
        return 2e-5 if self.is_supervised else 2e-6

    @property
    def max_logprob_gap(self) -> float:
        """`rollout.max_logprob_gap`, with `auto` worked out."""
        if self.rollout.max_logprob_gap == "auto":
            return 0.15 if self.model.dtype in ("bfloat16", "float16") else 0.01
        return self.rollout.max_logprob_gap

    @property
    def micro_batch_tokens(self) -> int:
        """`learner.micro_batch_tokens`. A plan sizes it for a GPU, so an `auto` that is left means a CPU."""
        tokens = self.learner.micro_batch_tokens
        return 512 if tokens == "auto" else tokens

    @property
    def batch_tokens(self) -> int:
        """`rollout.batch_tokens`. A plan sizes it for a GPU, so an `auto` that is left means a CPU."""
        tokens = self.rollout.batch_tokens
        return 32768 if tokens == "auto" else tokens

    @field_validator("reward", mode="before")
    @classmethod
    def _names_to_weights(cls, value: Any) -> Any:
        """`name` and `name=weight`, alone or in a list, are short for the table of weights."""
        if not isinstance(value, str | list):
            return value
        weights: dict[str, Any] = {}
        for entry in _as_list(value):
            name, _, weight = str(entry).partition("=")
            if name.strip() in weights:
                raise ValueError(f"{name} is named twice; name it once, as {name}=WEIGHT")
            weights[name.strip()] = weight or 1.0
        return weights

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        """Refuse settings that are each valid, but not together."""
        if self.learner.minibatches > self.rollout.prompts:
            raise ValueError(
                f"learner.minibatches is {self.learner.minibatches}, but each needs a prompt; "
                f"lower it to rollout.prompts ({self.rollout.prompts}) or less"
            )
        if not self.cluster.ray and (flag := self._flag_that_spares_ray()):
            raise ValueError(f"This needs Ray, which is off; pass {flag}, or --set cluster.ray=true")
        if self.rollout.overlap and not self.learner.sampler_cap:
            raise ValueError("rollout.overlap trains on older samples, which needs learner.sampler_cap above 0")
        if self.model.quantize != "none" and not self.model.lora_rank:
            raise ValueError("model.quantize freezes the weights, so it needs LoRA; set model.lora_rank=16, or drop it")
        if self.model.quantize != "none" and self.learner.shard:
            raise ValueError("learner.shard cannot split quantized weights; drop it, or model.quantize")
        if self.is_interactive and self.rollout.overlap:
            raise ValueError("rollout.overlap cannot draw ahead with tools or an environment; drop it")
        if self.is_interactive and (self.prompt.verbatim or not self.prompt.chat):
            raise ValueError(
                "Tools and environments need the chat template; drop prompt.verbatim and prompt.chat=false"
            )
        for method in self.active_methods:
            method.check_settings(self)
        return self

    def _flag_that_spares_ray(self) -> str | None:
        """If a setting needs Ray, the flag that would undo it."""
        if self.cluster.address not in ("", "local"):
            return "--address local"
        if self.learner.workers > 1:
            return "--learners 1"
        if self.rollout.tensor_parallel > 1:
            return "--set rollout.tensor_parallel=1"
        return None


def setting_fields() -> dict[str, FieldInfo]:
    """Each setting's pydantic field, by its dotted key."""
    fields = {}
    for name, field in Config.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            for key, inner_field in field.annotation.model_fields.items():
                fields[f"{name}.{key}"] = inner_field
        else:
            fields[name] = field
    return fields


def to_toml(config: Config) -> str:
    """The text of a run's config.toml. It states the automatic values, so that they cannot drift."""
    settings = config.model_dump(mode="json")
    settings["learner"]["learning_rate"] = config.learning_rate
    settings["rollout"]["max_logprob_gap"] = config.max_logprob_gap
    return tomli_w.dumps(settings)
