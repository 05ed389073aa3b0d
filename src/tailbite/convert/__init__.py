"""The converter: from a transformers model to an EXL3 checkpoint."""

from tailbite.convert.output.report import LayerReport, Report
from tailbite.convert.pipeline import quantize

__all__ = ["LayerReport", "Report", "quantize"]
