"""`rlme chat`: talks to a run's model or to any other, with the prompts that it was trained on."""

import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

from rich.live import Live
from rich.table import Table
from rich.text import Text

from rlme.commands.export import choose_weights
from rlme.commands.speaker import Speaker
from rlme.config import Config, Flags
from rlme.core import Message, UserError, derive_seed
from rlme.core.messages import write_transcript
from rlme.core.terminal_text import printable
from rlme.data.prompts import Prompts
from rlme.data.tokenizer import Tokenizer
from rlme.engines.choice import choose_engine
from rlme.exporting.template import words_around_question
from rlme.planning.eval_settings import eval_config, model_to_open, with_rows_system_turn
from rlme.planning.launch import with_builtin_model
from rlme.planning.merging import whole_model
from rlme.planning.world import open_tools
from rlme.reporting.terminal import Display
from rlme.rollout.sampler import Sampler
from rlme.rollout.world import World
from rlme.store.saved_weights import SavedWeights, find_saved_weights

_HELP = "Type a message. /new begins another conversation, and Ctrl-D ends."
_ESCAPES = str.maketrans({"\n": "\\n", "\t": "\\t"})


@dataclass(frozen=True, kw_only=True)
class ChatOptions:
    """The flags of `rlme chat` that are not settings."""

    temperature: float  # 0 is greedy
    shows_untrained: bool
    best: bool


def chat(name: str, flags: Flags, options: ChatOptions) -> None:
    """On a terminal it is a conversation. Elsewhere each line of input is a prompt of its own."""
    with ExitStack() as stack:
        notes = stack.enter_context(closing(Display(stderr=True)))
        saved = choose_weights(Path(name).expanduser(), best=True) if options.best else find_saved_weights(name)
        if options.shows_untrained and not saved:
            raise UserError(
                f"{name} is not a run, so it has no untrained model. Give a run's folder, or drop --untrained."
            )
        config, tokenizer = _settings_of(name, saved, flags)
        wording = words_around_question(config.prompt.template)
        if not wording:
            notes.warn("prompt.template needs a row's columns, so your words go to the model as they are.")

        world = stack.enter_context(open_tools(config, tokenizer, notes))

        notes.phase("load the model")
        speakers = _load_speakers(config, tokenizer, world, saved, options, stack)
        notes.close()
        before, after = wording or ("", "")
        talk = _converse if sys.stdin.isatty() else _answer_lines
        talk(speakers, lambda words: Message("user", before + words + after), config.seed, notes)


def _settings_of(name: str, saved: SavedWeights | None, flags: Flags) -> tuple[Config, Tokenizer]:
    """A run's own prompt settings, or an export's, beneath the flags."""
    values = {"model.name": model_to_open(name, saved), "rollout.engine": "transformers"}  # it alone streams
    if saved:
        values["prompt.system"] = with_rows_system_turn(saved.config, saved.run).prompt.system
    flags = replace(flags, values=values | {key: value for key, value in flags.values.items() if value is not None})
    lora_rank = saved.config.model.lora_rank if saved else 0

    model = with_builtin_model(eval_config(flags, saved, lora_rank)).model
    tokenizer = Tokenizer(model.name, model.trust_remote_code)
    tokenizer.architecture.check_trainable(tokenizer.name, tokenizer.model_config)
    config = eval_config(replace(flags, defaults=tokenizer.exported_settings), saved, lora_rank)
    config = config.changed({"model.name": model.name, "rollout.engine": "transformers", "prompt.leak": ""})
    Prompts([], config, tokenizer)  # it refuses a model that cannot be prompted
    choose_engine(config, gpus=0, model_config=tokenizer.model_config, trains=False)  # and this its precision
    return config, tokenizer


def _load_speakers(
    config: Config,
    tokenizer: Tokenizer,
    world: World | None,
    saved: SavedWeights | None,
    options: ChatOptions,
    stack: ExitStack,
) -> list[Speaker]:
    from rlme.engines.transformers_engine import TransformersEngine

    def load(label: str, name: str) -> Speaker:
        folder = whole_model(config.model.changed({"name": name}), stack)
        engine = TransformersEngine(config.changed({"model.name": folder}))
        return Speaker(label, Sampler(config, tokenizer, engine, world), options.temperature)

    tokenizer.make_missing_weights(Display(stderr=True).say)
    trained = load("trained", config.model.name)
    if saved and config.model.lora_rank:
        trained.sampler.engine.load(saved.read_weights())
    if not (saved and options.shows_untrained):
        return [trained]
    if config.model.lora_rank:
        return [trained, replace(trained, label="untrained", uses_adapter=False)]
    return [trained, load("untrained", saved.config.model.name)]


def _answer_lines(speakers: Sequence[Speaker], as_turn: Callable[[str], Message], seed: int, notes: Display) -> None:
    """Write a line for each line that is read, so that the two stay in step. A tab parts two speakers' replies."""
    if len(speakers) > 1:
        notes.say("Each line has the trained model's reply, a tab, and the untrained model's.", "dim")
    for number, line in enumerate(sys.stdin.buffer, 1):
        words = line.decode("utf-8-sig", errors="replace").strip()
        try:
            for speaker in speakers if words else ():
                print("\t" if speaker is not speakers[0] else "", end="")
                _answer_line(speaker, as_turn(words), derive_seed("chat", seed, number), notes)
        except UserError as error:
            notes.warn(f"Line {number}: {error}")
        print(flush=True)


def _answer_line(speaker: Speaker, turn: Message, seed: int, notes: Display) -> None:
    """Only the last reply goes on the line. Any calls and results go to the standard error."""
    show = _printer(_on_one_line)
    if not speaker.sampler.world:
        speaker.reply([turn], seed, show)
        return
    *earlier_turns, reply = speaker.reply([turn], seed, lambda _: None)
    if earlier_turns:
        notes.say(write_transcript(map(Message.to_dict, earlier_turns)), "dim")
    show(reply.content)


def _converse(speakers: Sequence[Speaker], as_turn: Callable[[str], Message], seed: int, notes: Display) -> None:
    """Each speaker has a conversation of its own, with the same user's turns."""
    with suppress(ImportError):
        import readline  # noqa: F401 - `input` then has editing keys and a history

    notes.say(_HELP, "dim")
    conversations: list[list[Message]] = [[] for _ in speakers]
    for number in count(1):
        try:
            words = input("\n> ").strip()
        except (EOFError, KeyboardInterrupt):
            print()
            return
        if words == "/new":
            conversations = [[] for _ in speakers]
        elif words:
            asked = [[*turns, as_turn(words)] for turns in conversations]
            try:
                replies = _stream_replies(speakers, asked, derive_seed("chat", seed, number))
                conversations = [turns + reply for turns, reply in zip(asked, replies, strict=True)]
            except KeyboardInterrupt:
                notes.say("\nStopped. That exchange is forgotten.", "dim")
            except UserError as error:
                notes.say(str(error), "yellow")


def _stream_replies(speakers: Sequence[Speaker], asked: Sequence[Sequence[Message]], seed: int) -> list[list[Message]]:
    if len(speakers) == 1:
        reply = speakers[0].reply(asked[0], seed, _printer(printable))
        print()
        return [reply]

    replies = []
    texts = [""] * len(speakers)
    with Live(auto_refresh=False) as live:
        for index, speaker in enumerate(speakers):

            def show(text: str, index: int = index) -> None:
                texts[index] = text
                live.update(_side_by_side(speakers, texts), refresh=True)

            replies.append(speaker.reply(asked[index], seed, show))
    return replies


def _side_by_side(speakers: Sequence[Speaker], replies: Sequence[str]) -> Table:
    table = Table(expand=True, show_edge=False)
    for speaker in speakers:
        table.add_column(speaker.label, ratio=1, overflow="fold")
    table.add_row(*(Text(printable(reply.strip())) for reply in replies))
    return table


def _printer(as_shown: Callable[[str], str]) -> Callable[[str], None]:
    """A function that is given a growing text again and again, and prints what is new in it."""
    printed = 0

    def show(text: str) -> None:
        nonlocal printed
        text = text.strip()
        print(as_shown(text[printed:]), end="", flush=True)
        printed = max(printed, len(text))

    return show


def _on_one_line(text: str) -> str:
    return printable(text.translate(_ESCAPES))
