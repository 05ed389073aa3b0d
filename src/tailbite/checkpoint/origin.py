"""Going back to the files of a model that has been loaded."""

from contextlib import suppress
from pathlib import Path

from tokenizers import Tokenizer
from transformers import PreTrainedConfig, PreTrainedModel

from tailbite.checkpoint.folder import Checkpoint
from tailbite.errors import InputError, TailbiteError

Origin = tuple[PreTrainedConfig, Path | None]  # with the model's folder, if it has one

_MEND = "use a smaller model with the same tokenizer"


def source_of(model: PreTrainedModel) -> Checkpoint:
    name, commit = str(model.name_or_path), getattr(model.config, "_commit_hash", None)
    if not name:
        raise InputError("images and draft layers need the model's files; load the model from its folder")
    return Checkpoint(f"{name}@{commit}" if commit and not Path(name).is_dir() else name)


def origin_of(model: PreTrainedModel) -> Origin:
    try:
        return model.config, source_of(model).folder
    except TailbiteError:
        return model.config, None


def check_same_vocabulary(model: Origin, drafter: Origin) -> None:
    """By their tokenizers' files if both have one, since a family's embeddings may be padded to several sizes."""
    ours, theirs = _vocabulary(model[1]), _vocabulary(drafter[1])
    if ours and theirs:
        if token := next((token for token, number in ours.items() if theirs.get(token) != number), None):
            raise InputError(f"the drafter's vocabulary is not the model's: they differ in {token!r:.40}; {_MEND}")
        return
    sizes = [config.get_text_config().vocab_size for config, _ in (drafter, model)]
    if sizes[0] != sizes[1]:
        raise InputError(f"the drafter's vocabulary has {sizes[0]} tokens, and the model's {sizes[1]}; {_MEND}")


def _vocabulary(folder: Path | None) -> dict[str, int] | None:
    with suppress(Exception):  # tokenizers raises no narrower class
        if folder is not None:
            return Tokenizer.from_file(str(folder / "tokenizer.json")).get_vocab(with_added_tokens=False)
    return None
