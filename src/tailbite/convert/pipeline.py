"""The converter's public call."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

from tailbite.convert.job import Job, Progress
from tailbite.convert.output.report import Report


def quantize(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    bits: float | None = None,
    size: int | str | None = None,
    head_bits: float = 6,
    embed_bits: int = 16,
    codebook: str = "mul1",
    calibration: str | os.PathLike[str] | None = None,
    effort: str | None = None,
    device: str | torch.device | None = None,
    seed: int = 0,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> Report:
    """Convert a transformers model, given by folder or hub id, into an EXL3 checkpoint in the folder `output`.

    An interrupted conversion resumes when the call is repeated. Under torchrun, every rank makes the same call.

    Args:
        bits: the blocks' mean bits a weight, from 1 to 8; 4 by default. Fractions are met by mixing rates.
        size: in place of `bits`, the most that the folder may take, in bytes or as text such as "12GB".
        head_bits: the head's rate, or 16 to leave it unquantized.
        embed_bits: the embedding's rate, a whole number from 1 to 8, or 16 to leave it unquantized.
        codebook: "mul1", "mcg" or "3inst".
        calibration: a text, JSON Lines or Parquet file, or a dataset on the hub. Without one, a model of up to 3
            billion weights writes its own text, and a larger one takes a public dataset's.
        effort: "fast", the default on a CPU, "normal", the default on a GPU, or "best".
        seed: fixes the calibration text and the random signs.
        overwrite: replace an EXL3 model in `output`, once the new one is complete, or drop another unfinished one.
        progress: called with the name of the stage, the work done in it and its whole work.
    """
    with _usual_torch():
        job = Job(
            model,
            output,
            bits=bits,
            size=size,
            head_bits=head_bits,
            embed_bits=embed_bits,
            codebook=codebook,
            calibration=calibration,
            effort=effort,
            device=device,
            seed=seed,
            overwrite=overwrite,
        )
        return job.run(progress)


@contextmanager
def _usual_torch() -> Iterator[None]:
    """Whatever the caller has set, some stages take gradients, and all count on new tensors of fp32 on the host."""
    dtype = torch.get_default_dtype()
    on_host = nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")  # which slows calls
    torch.set_default_dtype(torch.float32)
    try:
        with (
            on_host,
            torch.inference_mode(False),
            torch.autocast("cpu", enabled=False),
            torch.autocast("cuda", enabled=False),
        ):
            yield
    finally:
        torch.set_default_dtype(dtype)
