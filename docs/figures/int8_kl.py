"""What int8 products add to the KL, on a CPU: int8_kl.py MODEL TEXT EVERY BITS:OUTLIERS...

The layers of one block in EVERY are rounded by plain LDLQ, on other rows of the text than those that are scored. They
are then multiplied exactly, and as the int8 kernels do it.

Unless OUTLIERS is 0, one input in 256 of each such layer gains so many times the typical input's size, varying by 30%
among tokens, and the original layer's answer to that is taken off the output. So the model stays the same, the rounding
knows the outliers from its Hessian, and unlike a channel that is merely rescaled, they cannot be taken up by suh.
"""

import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tailbite.convert.rounding.matrix import quantize_matrix
from tailbite.evaluate.text import read_rows
from tailbite.trellis.format.reference import decode_inner, decode_weight
from tailbite.trellis.linear.int8.reference import rounded_product

SCORED, CALIBRATION, LENGTH = 3, 12, 256


class Rounded(torch.nn.Module):
    in_int8 = False

    def __init__(self, layer, inputs, bits, outliers):
        super().__init__()
        self.width, self.channels = layer.out_features, torch.randperm(layer.in_features)[: layer.in_features // 256]
        self.size, self.answer = outliers * inputs.square().mean(0).sqrt().median(), layer.weight.T[self.channels]
        x, _ = self.planted(inputs)
        self.codes = quantize_matrix(layer.weight.T, x.T @ x / len(x), bits, "mul1", prune=True)

    def planted(self, x):
        noise = torch.randn(len(x), len(self.channels), generator=torch.Generator().manual_seed(0))
        outliers = self.size * (1 + 0.3 * noise)
        return x.index_add(1, self.channels, outliers), outliers @ self.answer

    def forward(self, given):
        (x, answer), codes = self.planted(given.flatten(0, 1)), self.codes
        if self.in_int8:
            y = rounded_product(x, decode_inner(codes.trellis, "mul1"), codes.suh, codes.svh)
        else:
            y = x @ decode_weight(codes.trellis, codes.suh, codes.svh, "mul1")[: x.shape[1]]
        return (y[:, : self.width] - answer).unflatten(0, given.shape[:2])


def kl(expected, found):
    return float((expected.exp() * (expected - found)).sum(-1).mean())


def inputs_of(model, layers, rows):
    seen = {}
    hooks = [layer.register_forward_pre_hook(lambda layer, x: seen.update({layer: x[0]})) for layer in layers]
    model.model(rows)
    for hook in hooks:
        hook.remove()
    return {layer: x.flatten(0, 1) for layer, x in seen.items()}


@torch.inference_mode()
def main(name, file, every, *cases):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    rows = read_rows(Path(file), AutoTokenizer.from_pretrained(name), SCORED + CALIBRATION, LENGTH)
    blocks = model.model.layers[int(every) // 2 :: int(every)]
    layers = {path: layer for path, layer in blocks.named_modules() if isinstance(layer, torch.nn.Linear)}
    inputs, original = inputs_of(model, layers.values(), rows[SCORED:]), model(rows[:SCORED]).logits.log_softmax(-1)
    for case in cases:
        torch.manual_seed(0)
        for path, layer in layers.items():
            blocks.set_submodule(path, Rounded(layer, inputs[layer], *map(float, case.split(":"))))
        found = []
        for Rounded.in_int8 in False, True:
            found.append(model(rows[:SCORED]).logits.log_softmax(-1))
        exact, rounded, between = kl(original, found[0]), kl(original, found[1]), kl(*found)
        print(f"{case}: KL {exact:.5f}, and {rounded:.5f} in int8; between them {between / exact:.1%} of the first")


if __name__ == "__main__":
    main(*sys.argv[1:])
