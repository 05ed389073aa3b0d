"""A model that answers at the command line."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

from tailbite.cli.loader import Loader
from tailbite.cli.options import Loading, thinking_options
from tailbite.cli.output import note, printable, say, size

if TYPE_CHECKING:
    from tailbite.engine.answer import Answer, Piece
    from tailbite.engine.api import Engine

Message: TypeAlias = dict[str, Any]

_UNTIMED = 4  # tokens that wait for the prompt, for kernels to compile and for a capture


def system_messages(system: str | None) -> list[Message]:
    return [] if system is None else [{"role": "system", "content": system}]


def user_message(text: str, images: Sequence[bytes] = ()) -> Message:
    parts = [*({"type": "image", "image": image} for image in images), {"type": "text", "text": text}]
    return {"role": "user", "content": parts if images else text}


class Session(Loader):
    """It checks requests before `start` has read a weight, so that a refusal comes at once."""

    def __init__(self, model: str, loading: Loading) -> None:
        import torch

        from tailbite.checkpoint.skeleton import empty_model
        from tailbite.engine.intake import Intake
        from tailbite.families.vision import vision_of

        super().__init__(model, loading)
        weightless = empty_model(self.config, torch.float32)
        weightless.generation_config.eos_token_id = self.checkpoint.end_tokens()
        weightless.name_or_path = str(self.checkpoint.folder.absolute())
        vision = partial(vision_of, weightless, self.tokenizer, is_fused=True)  # only the loaded model can say no
        self._intake = Intake(weightless, self.tokenizer, self.cache_tokens, vision)
        self._has_tried_switch = False

    def check(self, prompt: str | list[Message], options: dict[str, Any]) -> None:
        """Raises what the engine would."""
        self._intake.requests(prompt, options)
        if "template_options" in options and not self._has_tried_switch:
            self._has_tried_switch = True
            on, off = (self._intake.tokenize([user_message("Hello")], thinking_options(each)) for each in (True, False))
            if on == off:
                note("This model's chat template has no switch for thinking, so the option changes nothing.")

    def start(self, max_batch: int = 1) -> "Engine":
        from tailbite.checkpoint.placement import module_bytes
        from tailbite.engine.api import Engine
        from tailbite.trellis.experts.offload.bank import usage

        model = self.load()
        draft = self.load_draft(model)
        models: list[Any] = [model] if isinstance(draft, str) else [model, draft]
        self._weight_bytes = sum(map(module_bytes, models)) + usage(model).slots
        room: dict[str, Any] = {"cache_bits": self.cache_bits, "cache_tokens": self.cache_tokens}
        self.engine = Engine(model, self.tokenizer, max_batch=max_batch, draft=draft, **room)
        return self.engine

    def report(self, answer: "Answer", *, with_memory: bool = True) -> None:
        """Ends the answer's line, and gives its speed."""
        say()
        seconds = answer.seconds
        parts = (
            [f"{answer.prompt_tokens - answer.cached_tokens} prompt tokens in {seconds[0]:.2f} s"] if seconds else []
        )
        timed = seconds[_UNTIMED - 1 :] if len(seconds) > _UNTIMED else seconds
        speed = f" at {(len(timed) - 1) / (timed[-1] - timed[0]):.1f} tokens/s" if len(timed) > 1 else ""
        parts.append(f"{len(answer.tokens)} new{speed}{'' if answer.finish_reason == 'stop' else ' (cut short)'}")
        parts += [f"{answer.accepted} of {answer.drafted} drafts accepted"] if answer.drafted else []
        note("; ".join([*parts, self.memory()] if with_memory else parts))

    def memory(self) -> str:
        import psutil
        import torch

        if self.engine.device.type == "cuda":
            total = f"peak on the GPU {size(torch.cuda.max_memory_allocated(self.engine.device))}"
        else:
            total = f"process {size(psutil.Process().memory_info().rss)}"
        return (
            f"memory: weights {size(self._weight_bytes)}, cache {size(self.engine.statistics().cache_bytes)}, {total}"
        )


def say_as_written(pieces: Iterable["Piece"]) -> None:
    """With any thinking, and the marks around it."""
    for piece in pieces:
        say(piece, end="")


def say_apart(pieces: Iterable["Piece"]) -> None:
    """The thinking goes to standard error, under a heading and dimmed."""
    from rich.console import Console

    console, thinking = Console(stderr=True, highlight=False), False
    try:
        for kind, text in (event for piece in pieces for event in piece.events):
            if thinking != (kind == "reasoning"):
                thinking = not thinking
                console.out("Thinking:" if thinking else "\n", style="dim")
            if thinking:
                console.out(printable(text), style="dim", end="")
            else:
                say(text, end="")
    finally:
        if thinking:
            note()
