"""One meaning for rotary settings that config.json gives in both their older and their newer form.

transformers lets `rope_scaling` replace `rope_parameters`, base and all, and ignores a `rope_theta` beside them.
"""

from pathlib import Path
from typing import Any

from tailbite.errors import InputError

_SCALED = ("linear", "dynamic", "yarn", "longrope", "llama3")


def settle_rope(file: Path, settings: dict[str, Any]) -> dict[str, Any]:
    """`settings` with `rope_scaling` merged into `rope_parameters` where both are given. Contradictions are refused."""
    settings = dict(settings)
    for key in ("rope_scaling", "rope_parameters"):
        if not isinstance(settings.get(key) or {}, dict):
            raise InputError(f"{key} in {file} must be a JSON object; correct it")
    scaling, parameters = settings.get("rope_scaling"), settings.get("rope_parameters")
    if isinstance(text := settings.get("text_config"), dict):
        if scaling:  # the language model never looks at the top level
            if (text.get("rope_scaling") or scaling) != scaling:
                raise _contradiction(file, "rope_scaling", "text_config's rope_scaling")
            text = text | {"rope_scaling": scaling}
        settings["text_config"] = settle_rope(file, text)
    if scaling and parameters:
        del settings["rope_scaling"]
        settings["rope_parameters"] = _merged(file, parameters, scaling)
    name = "rope_scaling" if settings.get("rope_scaling") else "rope_parameters"
    rope, theta = settings.get(name) or {}, settings.get("rope_theta")
    if theta is not None and rope.get("rope_theta") not in (None, theta):
        raise _contradiction(file, f"rope_theta ({theta})", f"the rope_theta in {name} ({rope['rope_theta']})")
    if rope.get("rope_type") == "default" and rope.get("type") in _SCALED:
        raise _contradiction(file, "type", f"rope_type in {name}")
    return settings


def _merged(file: Path, parameters: dict[str, Any], scaling: dict[str, Any]) -> dict[str, Any]:
    if parameters == scaling:
        return parameters
    if any(isinstance(each, dict) for each in (*parameters.values(), *scaling.values())):
        # Settings by type of layer. Scaling is for the layers that see the whole text.
        if not isinstance(full := parameters.get("full_attention"), dict) or "full_attention" in scaling:
            raise _contradiction(file, "rope_scaling", "rope_parameters")
        return parameters | {"full_attention": _merged(file, full, scaling)}
    old, new = _typed(parameters), _typed(scaling)
    if old.get("rope_type") == "default" and "rope_type" in new:
        del old["rope_type"]
    if any(old.get(key) not in (None, value) for key, value in new.items()) or "rope_type" not in new:
        raise _contradiction(file, "rope_scaling", "rope_parameters")
    return old | new


def _typed(rope: dict[str, Any]) -> dict[str, Any]:
    """With the older `type` spelled `rope_type`."""
    spelled = {"rope_type": rope["type"]} if "type" in rope else {}
    return spelled | {key: value for key, value in rope.items() if key != "type"}


def _contradiction(file: Path, one: str, other: str) -> InputError:
    return InputError(f"{one} and {other} disagree in {file}; keep only rope_parameters, with the values that you mean")
