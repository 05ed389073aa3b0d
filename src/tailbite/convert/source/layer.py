"""What is packed, and in which type all else is stored. The rules are ExLlamaV3's, so that it reads the output."""

import re
from dataclasses import dataclass

import torch

from tailbite.trellis.format.rotation import padded

# Read only at 16 bits and unpadded: routers, the delta rule's gates, MLA's expansion and an indexer's keys and weights.
_UNPACKED = re.compile(
    r"\.(mlp\.gate|shared_expert_gate|router\.proj|in_proj_(a|b|ba)|kv_b_proj|weights_proj|indexer\.wk)$"
)
_UNPACKED_IN = {"laguna": (".g_proj",)}
_KEEP_TYPE = re.compile(
    r"\.(A_log|dt_bias|D|conv1d\.(weight|bias)|(linear_attn|mixer)\.norm\.weight|layer_scalar|per_expert_scale)$"
    r"|_hc\.|\.hc_head\.|\.compressor\..*position_bias$"
)


@dataclass(frozen=True)
class SourceLayer:
    """One stored layer, named `key` in the output: the outputs `start:stop` of the module at `path`."""

    key: str
    path: str
    start: int
    stop: int
    inputs: int
    has_bias: bool
    is_expert: bool = False

    @property
    def outputs(self) -> int:
        return self.stop - self.start

    @property
    def padded_weights(self) -> int:
        return padded(self.inputs) * padded(self.outputs)


def stays_unpacked(path: str, model_type: str) -> bool:
    return bool(_UNPACKED.search(path)) or path.endswith(_UNPACKED_IN.get(model_type, ()))


def stored_type(name: str, tensor: torch.Tensor, *, in_block: bool) -> torch.dtype:
    """For a language model's tensor of floats that is not packed."""
    own = torch.float32 if tensor.dtype == torch.float64 else tensor.dtype
    if _KEEP_TYPE.search(name) or (name.endswith(".sinks") and own == torch.float32):
        return own
    if name.endswith(".e_score_correction_bias"):  # large beside its differences, which choose the experts
        return torch.float16 if own == torch.float16 else torch.float32
    is_matrix = in_block and tensor.dim() == 2 and name.endswith(".weight")
    is_half = is_matrix or name.endswith((".router.bias", ".sinks")) or own != torch.bfloat16
    return torch.float16 if is_half else own
