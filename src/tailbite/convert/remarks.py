"""What the user should know of a conversion that can go ahead."""

import re
from collections import defaultdict

import torch

from tailbite.checkpoint.foreign import unread_adapter
from tailbite.convert.effort import TOKENS_AN_INPUT
from tailbite.convert.plan import ConversionPlan

_CONTEXT = 8  # tokens. One that follows the same ones as another gives the layers much the same input
_MOST_NAMED = 4  # of one part of the model
_RUN_BY_EXLLAMAV3 = (
    "llama", "qwen3_moe", "qwen3_vl", "qwen3_next", "qwen3_5", "qwen3_5_moe", "gemma3", "gemma4", "gpt_oss", "glm4_moe",
    "glm4_moe_lite", "mistral", "minimax_m2", "laguna", "nemotron_h", "deepseek_v4",
)  # fmt: skip
_STORED_AS_EXLLAMAV3 = ("ministral3",)


def remarks(plan: ConversionPlan, rows: torch.Tensor | None) -> list[str]:
    """One line each. rows: the calibration text, unless the model writes it."""
    source, lines = plan.source, []
    if obstacle := source.exllamav3_obstacle():
        lines.append(f"tailbite will run this model, but ExLlamaV3 will not: {obstacle}")
    if source.left_out:
        lines.append(f"these tensors have no place in the model, and are left out: {_named(source.left_out)}")
    folder, read = source.checkpoint.folder, source.checkpoint.tensors.files
    if adapter := unread_adapter(folder):
        lines.append(adapter)
    # Mistral's `consolidated` files are a second copy of the same weights.
    others = sorted(file.name for file in folder.glob("[!.]*.safetensors") if file not in read)
    if others := [name for name in others if not name.startswith(("adapter_model.", "consolidated"))]:
        lines.append(f"these files are no part of the model's weights, and are left out: {', '.join(others)}")
    if rows is None:
        return lines
    tokens, widest = rows.numel(), max(layer.inputs for layer in plan.layers)
    enough = min(TOKENS_AN_INPUT * widest, plan.effort.rows * plan.effort.length // 2)
    if tokens < enough:
        lines.append(
            f"the calibration text is too short, with {tokens} tokens: the model will be worse than it need be, and "
            f"the reported errors flatter it; give at least {enough} tokens, or no --calibration"
        )
    elif (distinct := _distinct(rows)) < min(enough, tokens // 2):
        lines.append(
            f"the calibration text repeats itself, so that its {tokens} tokens are worth about {distinct}: the model "
            "will be worse than it need be, and the reported errors flatter it; give varied text, or no --calibration"
        )
    return lines


def exllamav3_verdict(plan: ConversionPlan) -> str:
    """For the model card: whether ExLlamaV3 can run the output, and how that is known."""
    source, family = plan.source, plan.source.config.model_type.removesuffix("_text")
    if obstacle := source.exllamav3_obstacle():
        return f"ExLlamaV3 cannot run it: {obstacle}."
    if family not in (*_RUN_BY_EXLLAMAV3, *_STORED_AS_EXLLAMAV3):
        return "Whether ExLlamaV3 runs it is not known: this architecture has not been checked against that library."
    is_recent = plan.packed_embedding or any(rate % 1 for rate in plan.rates.values())
    library = "ExLlamaV3 (later than 1.4.1)" if is_recent else "ExLlamaV3"
    if family in _STORED_AS_EXLLAMAV3:
        return f"{library} should run it: the tensors are those that it writes itself, but that has not been tried."
    caveat = " It leaves out this model's routing biases, so its answers differ." if family == "minimax_m2" else ""
    return f"{library} can run it: version 1.7.4 has run a tiny conversion of this architecture.{caveat}"


def _distinct(rows: torch.Tensor) -> int:
    """The number of different runs of `_CONTEXT` tokens, by their hashes."""
    tokens = rows.flatten()
    factors = torch.randint(2**40, (min(_CONTEXT, len(tokens)),), generator=torch.Generator().manual_seed(0))
    return len((tokens.unfold(0, len(factors), 1) * factors).sum(1).unique())


def _named(names: list[str]) -> str:
    """Each by its name, but a part that has many, such as a draft block, as a whole."""
    parts = defaultdict(list)
    for name in names:
        block = re.match(r".*?\.\d+(?=\.)", name)
        parts[block[0] if block else name].append(name)
    return ", ".join(
        f"{part}.* ({len(members)} tensors)" if len(members) > _MOST_NAMED else ", ".join(members)
        for part, members in parts.items()
    )
