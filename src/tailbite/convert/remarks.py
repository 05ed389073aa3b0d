"""What the user should know of a conversion that can go ahead."""

import re
from collections import defaultdict

from tailbite.convert.plan import ConversionPlan

_TOKENS_AN_INPUT = 4  # with fewer, the rounding hides its error in directions that the text happens to miss
_MOST_NAMED = 4  # of one part of the model


def remarks(plan: ConversionPlan, tokens: int | None) -> list[str]:
    """One line each. tokens: those of the calibration text, unless the model writes it."""
    source, lines = plan.source, []
    if obstacle := source.exllamav3_obstacle():
        lines.append(f"tailbite will run this model, but ExLlamaV3 will not: {obstacle}")
    if source.left_out:
        lines.append(f"these tensors have no place in the model, and are left out: {_named(source.left_out)}")
    widest = max(layer.inputs for layer in plan.layers)
    enough = min(_TOKENS_AN_INPUT * widest, plan.effort.rows * plan.effort.length // 2)
    if tokens is not None and tokens < enough:
        lines.append(
            f"the calibration text is too short, with {tokens} tokens: the model will be worse than it need be, and "
            f"the reported errors flatter it; give at least {enough} tokens, or no --calibration"
        )
    return lines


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
