"""One model's side of `rlme chat`: it answers a conversation, calls any tools, and streams what it writes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from rlme.core import Completion, Message, Problem, Request, UserError
from rlme.core.messages import write_transcript
from rlme.data.prompts import Prompt, Prompts
from rlme.planning.world import schemas_of
from rlme.rollout.conversation import Conversation
from rlme.rollout.playing import play
from rlme.rollout.sampler import Sampler
from rlme.rollout.turn_format import TurnFormat

Show = Callable[[str], None]  # is given all the text so far, whenever more of it is sure


@dataclass(frozen=True)
class Speaker:
    label: str
    sampler: Sampler
    temperature: float
    uses_adapter: bool = True

    def reply(self, turns: Sequence[Message], seed: int, show: Show) -> list[Message]:
        """Answer the last of the turns. Returns the reply, after any calls and their results."""
        config = self.sampler.config
        prompts = Prompts([], config, self.sampler.tokenizer, tools=schemas_of(self.sampler.world))
        prompt = self._prompt_that_fits(prompts, turns)
        room = self.sampler.tokenizer.context_length - len(prompt.tokens)
        sampling = self.sampler.sampling(self.temperature, min(config.rollout.max_tokens, room))
        conversation = None
        if world := self.sampler.world:
            conversation = Conversation(prompt, world, TurnFormat(prompts), seed=seed)

        earlier_text = ""  # of the replies and results that are finished
        shown_turns = 0
        tokens: list[int] = []

        def text_so_far() -> str:
            episode = self.sampler.to_episode(prompt, Completion(tuple(tokens), (), "length"))
            return earlier_text + config.prompt.opening + episode.messages[-1].content

        def on_token(token: int) -> None:
            nonlocal earlier_text, shown_turns
            if conversation and len(conversation.turns) > shown_turns:
                results = [turn.to_dict() for turn in conversation.turns[shown_turns:] if turn.role == "tool"]
                earlier_text = f"{text_so_far()}\n{write_transcript(results)}\n"
                shown_turns = len(conversation.turns)
                tokens.clear()
            tokens.append(token)
            show(_without_unsure_end(text_so_far(), sampling.stop_strings))

        streamed = replace(sampling, adapter=self.uses_adapter, on_token=on_token)
        if conversation and world:
            play(lambda: [conversation], world, self.sampler.engine, streamed, self.sampler.tokenizer.context_length)
        else:
            self.sampler.engine.generate([Request(prompt.tokens, (seed,))], streamed)
        show(text_so_far())
        earlier_turns = conversation.turns[:-1] if conversation else []
        return [*earlier_turns, Message("assistant", text_so_far().removeprefix(earlier_text))]

    def _prompt_that_fits(self, prompts: Prompts, turns: Sequence[Message]) -> Prompt:
        """The oldest exchanges are forgotten, until a whole reply has room or only the last turn is left."""
        context_length = self.sampler.tokenizer.context_length
        for start in (index for index, turn in enumerate(turns) if turn.role == "user"):
            *history, question = turns[start:]
            prompt = prompts.build(Problem(question=question.content, history=tuple(history)), question.content)
            if len(prompt.tokens) + self.sampler.config.rollout.max_tokens <= context_length:
                break
        if len(prompt.tokens) >= context_length:
            raise UserError(
                f"That message makes a prompt of {len(prompt.tokens)} tokens, and the model reads only "
                f"{context_length} in all. Shorten it."
            )
        return prompt


def _without_unsure_end(text: str, stop_strings: Sequence[str]) -> str:
    """The next token may complete a character, or a stop string, which is not to be shown."""
    text = text.rstrip("\N{REPLACEMENT CHARACTER}")
    begun = [length for stop in stop_strings for length in range(1, len(stop)) if text.endswith(stop[:length])]
    return text[: len(text) - max(begun, default=0)]
