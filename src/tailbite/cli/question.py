"""One request of `generate`: from its options, or from a line of a batch."""

from dataclasses import dataclass, field
from typing import Any

from tailbite.cli.inputs import read_image_file
from tailbite.cli.session import Message, system_messages, user_message
from tailbite.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Question:
    prompt: str = "Hello"  # as it stands here, it tries the options
    messages: list[Message] | None = None  # in place of a prompt
    system: str | None = None
    images: list[str] = field(default_factory=list)  # names of files
    raw: bool = False
    options: dict[str, Any]  # the engine's

    def __post_init__(self) -> None:
        if self.raw and (need := self._need_of_template()):
            raise InputError(f"{need} needs the chat template; leave out --raw")
        if self.messages == [] or not self.prompt.strip():
            raise InputError("the prompt is empty; give the text to answer")
        if self.messages and self.images:
            raise InputError("images go with a prompt, and not with messages")
        if self.messages and self.system is not None and self.messages[0].get("role") == "system":
            raise InputError("the messages have a system message of their own; leave out one of the two")

    def _need_of_template(self) -> str | None:
        needs = {
            "a list of messages": self.messages,
            "--system": self.system,
            "--image": self.images or None,
            "the switch for thinking": self.options.get("template_options"),
        }
        return next((name for name, given in needs.items() if given is not None), None)

    def for_engine(self, tokenizer: Any) -> tuple[str | list[Message], dict[str, Any]]:
        """The prompt and the options. A model with no chat template continues a bare prompt."""
        if self.raw or not (tokenizer.chat_template or self._need_of_template()):
            return self.prompt, self.options
        messages = self.messages or [user_message(self.prompt, [read_image_file(name) for name in self.images])]
        return [*system_messages(self.system), *messages], self.options | {"reason_first": True}
