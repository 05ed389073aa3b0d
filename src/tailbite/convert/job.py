"""A conversion that has passed its quick checks, and its stages in order."""

import json
import os
import warnings
import zlib
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from tailbite.checkpoint.files import user_path
from tailbite.checkpoint.folder import Checkpoint
from tailbite.convert import estimate
from tailbite.convert.calibration.datasets import DEFAULT_DATASET
from tailbite.convert.calibration.sampling import pieces_at_once, write_rows
from tailbite.convert.calibration.text import Passages, Rows, rows_from_passages
from tailbite.convert.divergence import Divergence
from tailbite.convert.effort import choose_effort
from tailbite.convert.migration import adopt_blocks
from tailbite.convert.output import card, occupants, shards
from tailbite.convert.output.folder import WORK, Output, check_disk, scratch_folder
from tailbite.convert.output.inherited import inherited_files
from tailbite.convert.output.licence import licence_of
from tailbite.convert.output.report import LayerReport, Report
from tailbite.convert.output.work import Work, differences, unpack
from tailbite.convert.plan import ConversionPlan, parse_size
from tailbite.convert.quality import measure_quality
from tailbite.convert.ranks import Ranks
from tailbite.convert.remarks import exllamav3_verdict, remarks
from tailbite.convert.rounding.allocation import check_rates
from tailbite.convert.rounding.layers import Ledger, round_model
from tailbite.convert.rounding.sensitivity import Measured, measure
from tailbite.convert.rounding.tuning import tune
from tailbite.convert.rounding.uncalibrated import round_uncalibrated
from tailbite.convert.source.driver import Driver
from tailbite.convert.source.model import Source
from tailbite.convert.source.stored import checksum
from tailbite.errors import CapacityError, InputError

Progress = Callable[[str, int, int], None]
LARGEST_WRITER = 3 * 10**9  # weights. A larger model is not asked to write its own text, which needs all of it loaded


class Job:
    """The arguments are those of `quantize`. Nothing is written before `run`."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        output: str | os.PathLike[str],
        *,
        bits: float | None,
        size: int | str | None,
        head_bits: float,
        codebook: str,
        calibration: str | os.PathLike[str] | None,
        effort: str | None,
        device: str | torch.device | None,
        seed: int,
        overwrite: bool,
        embed_bits: int,
    ) -> None:
        if bits is not None and size is not None:
            raise InputError("give the bits or the size, not both")
        check_rates(bits := 4.0 if bits is None else bits, head_bits, codebook, embed_bits)
        self._most = most = None if size is None else parse_size(size)
        if not isinstance(seed, int) or not 0 <= seed < 2**32:
            raise InputError(f"the seed must be a whole number from 0 to {2**32 - 1}, not {seed!r}")
        self.ranks, self._output = Ranks(device), Output(user_path(output), overwrite=overwrite)
        self.folder, level = self._output.folder, choose_effort(effort, self.ranks.device)
        self._texts: dict[str, bytes | None] = dict.fromkeys((card.CARD, card.TABLE, card.PLOT))
        given = [place for place in (model, calibration) if place is not None and _is_local(place)]
        self._output.refuse_inside(map(user_path, given))
        if self.ranks.leads:
            self._output.check(self._texts)
        passages = None if calibration is None else Passages(calibration)
        self.calibration = None if calibration is None else _public_name(calibration)
        self._name, self._on_hub = _public_name(model), not _is_local(model)
        source = Source(Checkpoint(model), self.ranks.device)
        self._output.refuse_inside([*source.checkpoint.tensors.files, *source.checkpoint.side_files()])
        source.checkpoint.generation_config()  # these two refuse what `load` would refuse in the output
        source.checkpoint.end_tokens()
        self._inherited = inherited_files(source.checkpoint)
        self._texts |= self._inherited
        self._licence = licence_of(source.checkpoint.folder, self._inherited)
        is_writer = calibration is None and source.count(source.text_names()) <= LARGEST_WRITER
        if is_writer and not any(
            layer.is_expert for layer in source.layers
        ):  # an expert sees only a share of the tokens
            level = level.for_writing(max(layer.inputs for layer in source.layers))
        plan = ConversionPlan(source, level, float(bits), float(head_bits), codebook, seed, embed_bits=int(embed_bits))
        self.plan = plan if most is None else plan.fitted(most)
        if calibration is None and not is_writer:
            passages, self.calibration = Passages(DEFAULT_DATASET), DEFAULT_DATASET

        self._tokenizer, self._rows = source.checkpoint.tokenizer(), None
        length = min(level.length, source.longest_row or level.length)
        if passages is None:
            count, piece = level.written_rows * level.length // length, min(level.piece, length)
        else:
            shape = {"rows": level.rows * level.length // length, "length": length}
            self._rows = rows_from_passages(passages, self._tokenizer, **shape, vocabulary=source.vocabulary, seed=seed)
            (count, length), piece = self._rows.calibration.shape, 0
        self.text = estimate.Text(count, length, min(count, level.probed_rows * level.length // length), piece)
        self.needs = estimate.needs(self.plan, self.text, self.ranks.count)
        self.remarks = remarks(self.plan, self._rows.calibration if self._rows else None)

    def check_room(self) -> None:
        """Refuse a folder that other files or another job's work take up, and too little memory or disk."""
        if self.ranks.leads:
            self._output.check(self._texts)
            if not self._output.overwrite:
                self._output.work.refuse_other(self._facts())
        estimate.check_memory(self.plan, self.needs)
        if (text := self.text).piece:
            pieces_at_once(self.plan.source, -(-text.rows * text.length // text.piece), text.piece)
        if self.ranks.leads:
            check_disk(self.folder, self.needs.disk - self._output.work.size)
        else:
            check_disk(scratch_folder(self.folder), self.needs.scratch)

    def run(self, progress: Progress | None = None) -> Report:
        self.check_room()
        with ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            stack.enter_context(self.ranks.together())
            work = stack.enter_context(self._output.staged(self._texts)) if self.ranks.leads else None
            try:
                return self._stages(work, progress or (lambda *_: None))
            except torch.OutOfMemoryError as error:
                raise CapacityError(
                    f"{self.ranks.device} ran out of memory; free some, and run the same command again to resume"
                ) from error

    def _stages(self, work: Work | None, notify: Progress) -> Report:
        """Only the leader has a work folder."""
        source, ranks = self.plan.source, self.ranks
        driver, draft_checksum = self._check(work, partial(notify, "Checking weights"))
        rows, held_out = self._calibration_rows(work, partial(notify, "Writing calibration text"))
        plan = self._measure(driver, rows, work, partial(notify, "Measuring sensitivity"))
        plan = replace(plan, settled=ranks.share_json(work and adopt_blocks(plan, work)))
        if work and self._most and plan.folder_size > self._most:
            warnings.warn(
                f"with the blocks that an earlier release finished, the model may take {plan.folder_size:,} bytes, "
                f"which is more than {self._most:,}; for less, convert it again",
                stacklevel=1,
            )

        def recall(index: int) -> Measured:
            return Measured(self._shared(work, f"sensitivity-{index}"))

        ledger = tuned = None
        if work:
            writer = shards.ShardWriter(work.model, plan.modules, shards.SHARD_BYTES)
            for name in plan.copied:
                writer.write({source.output_name(name): plan.as_stored(name, source.read(name))})
            ledger = Ledger(work, writer)
        layers, resumed = round_model(plan, driver, rows, ranks, ledger, recall, partial(notify, "Quantizing"))
        rest = ranks.share_json(ledger and round_uncalibrated(plan, ledger, draft_checksum, notify))
        uncalibrated = {each["key"]: LayerReport(**each) for each in rest}
        if work and plan.effort.tuning_steps:
            tuned = tune(plan, driver, rows, ranks.alone(), work, writer, partial(notify, "Tuning scales"))
        tuned = ranks.share_json(tuned)
        quality: tuple[Any, list[float]] = None, []
        if work and held_out is not None:
            quality = measure_quality(
                plan, driver, held_out, ranks.alone(), writer, partial(notify, "Measuring quality")
            )
        divergence, drift = ranks.share_json([quality[0] and asdict(quality[0]), quality[1]])
        report = Report(
            folder=self.folder,
            bits=plan.bits,
            effort=plan.effort.name,
            pruned=plan.effort.prune and source.device.type == "cpu",  # on a GPU it costs next to nothing
            calibration_tokens=rows.numel(),
            source_size=sum(meta.nbytes for meta in source.checkpoint.tensors.meta.values()),
            size=plan.size,
            layers=tuple(layers),
            resumed_blocks=resumed,
            tuned_kl=tuned and tuple(tuned),
            drafts=tuple(uncalibrated[layer.key] for layer in source.drafts.layers),
            embedding=uncalibrated.get(plan.embedding_key),
            held_out=divergence and Divergence(**divergence),
            drift=tuple(drift),
        )
        if work:
            writer.finish()
            # Last, and on scales that every run writes anew, so that saved work never holds the factors.
            writer.write({name: writer.read(name) * factor for name, factor in plan.restatement.factors.items()})
            self._write_texts(plan, rows, report, work.model, writer.files)
        return report

    def _facts(self) -> dict[str, Any]:
        """What decides the output's bytes, but for the weights, which take long to read."""
        plan, source = self.plan, self.plan.source
        settings = json.dumps(source.checkpoint.raw_config, sort_keys=True).encode()
        return {
            "bits": plan.target_bits,
            "size": self._most,
            "head bits": plan.head_bits,
            "embed bits": plan.embed_bits,
            "codebook": plan.codebook,
            "effort": plan.effort.name,
            "seed": plan.seed,
            "device": source.device.type,
            "config.json": f"crc {zlib.crc32(settings)}",
            "calibration text": "crc, none" if self._rows is None else f"crc {checksum([self._rows.calibration])}",
        }

    def _check(self, work: Work | None, advance: Callable[[int, int], None]) -> tuple[Driver, int]:
        """The checks that read the weights. They settle whether saved work belongs to this job.

        Returns the driver, and the checksum of the draft layers.
        """
        plan, source, facts = self.plan, self.plan.source, self._facts()
        with source.blamed("on its first tokens", "check config.json, or try another release of transformers"):
            driver = Driver(source)
            driver.check_blocks()
        weights, drafts = source.check_values(plan.halved(), advance)
        facts["weights"] = f"crc {weights}"
        if different := differences(self.ranks.share_json(facts), facts):
            raise InputError(f"rank {self.ranks.rank} differs from rank 0 in {', '.join(different)}; give all one job")
        if work:
            work.start(facts, overwrite=self._output.overwrite)
            for remark in self.remarks:
                warnings.warn(remark, stacklevel=1)
        return driver, drafts

    def _calibration_rows(self, work: Work | None, advance: Callable[[int, int], None]) -> Rows:
        if self._rows is not None:
            return self._rows
        if work and not work.read("text"):
            how: dict[str, Any] = {"rows": self.text.rows, "length": self.text.length, "piece": self.text.piece}
            how |= {"seed": self.plan.seed, "sparing": self.plan.effort.sparing}
            rows = write_rows(self.plan.source, self._tokenizer, **how, advance=advance)
            work.save(
                "text", ({"rows": rows.calibration} | ({} if rows.held_out is None else {"held": rows.held_out}), None)
            )
        saved = self._shared(work, "text")
        return Rows(saved["rows"], saved.get("held"))  # the first release held none out

    def _shared(self, work: Work | None, name: str) -> dict[str, torch.Tensor]:
        piece = unpack(self.ranks.share(work.read(name) if work else b""))
        if piece is None:
            raise InputError(f"{self.folder / WORK} was changed during the conversion; run the same command again")
        return piece[0]

    def _measure(
        self, driver: Driver, rows: torch.Tensor, work: Work | None, advance: Callable[[int, int], None]
    ) -> ConversionPlan:
        """Save each block's sensitivity, unless all are saved. Returns the plan with its final rates."""
        plan, count = self.plan, self.text.probed_rows
        saved: list[Any] = []  # each block's costs
        for index, layers in enumerate([*plan.source.blocks, [plan.source.head]]):
            piece = work.load(f"sensitivity-{index}") if work else None
            saved.append(piece[1] if piece and Measured(piece[0]).covers(layers) else None)
        if None in (saved := self.ranks.share_json(saved)):
            probed = rows[torch.arange(count) * len(rows) // count]
            for index, piece in measure(plan, driver, probed, self.ranks, scratch_folder(self.folder), advance):
                saved[index] = piece[1]
                if work:
                    work.save(f"sensitivity-{index}", piece)
        costs = {key: cost for each in saved for key, cost in each.items()}
        return replace(plan, costs=costs) if plan.effort.weighs_rates else plan

    def _write_texts(
        self, plan: ConversionPlan, rows: torch.Tensor, report: Report, folder: Path, weights: set[Path]
    ) -> None:
        for file in [file for file in folder.rglob("*") if file.is_file() and file not in weights]:
            file.unlink()  # an earlier run's, whose source may have had other files
        origin = card.Origin(
            source=self._name,
            on_hub=self._on_hub,
            calibration=self.calibration or "",
            codebook=plan.codebook,
            licence=self._licence,
            exllamav3=exllamav3_verdict(plan),
            in_bf16=plan.source.dtype == torch.bfloat16,
        )
        texts = card.describe(report, origin)
        settings = plan.files(rows)
        record = settings.pop(occupants.RECORD)
        texts |= {name: json.dumps(content, indent=2) + "\n" for name, content in settings.items()}
        for name, content in (self._inherited | {name: text.encode() for name, text in texts.items()}).items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content)
        record[occupants.WRITTEN] = occupants.checksums(folder)
        (folder / occupants.RECORD).write_bytes(f"{json.dumps(record, indent=2)}\n".encode())


def _is_local(place: str | os.PathLike[str]) -> bool:
    return os.path.lexists(user_path(place))


def _public_name(place: str | os.PathLike[str]) -> str:
    """A hub id, or a local path's last part: the output may be published, and the rest is private."""
    if not _is_local(place):
        return os.fspath(place)
    return Path(os.path.abspath(user_path(place))).name  # noqa: PTH100, to keep a link's name
