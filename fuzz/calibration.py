"""Fuzzes the reading of calibration files, which must give rows or a one-line refusal.

pip install atheris
python fuzz/calibration.py -max_total_time=600 -timeout=20 -rss_limit_mb=1500
"""

import gzip
import json
import sys
import tempfile
from pathlib import Path

import atheris
import pyarrow
import pyarrow.parquet

from tailbite.convert.calibration import records
from tailbite.convert.calibration import text as calibration
from tailbite.errors import TailbiteError

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from tiny_models import VOCABULARY, tiny_tokenizer

NAMES = ("a.txt", "a.jsonl", "a.txt.gz", "a.json.gz", "a.parquet")  # chosen by an input's first byte
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes?"}]
RECORDS = [
    "bare",
    {"text": "Première ligne"},
    {"messages": CHAT},
    {"conversations": [{"from": "human", "value": [{"type": "text", "text": "Hi"}]}]},
    [{"role": "assistant", "content": None, "tool_calls": [{"name": "f"}]}],
]


def seeds() -> list[bytes]:
    lines = [json.dumps(record).encode() + b"\n" for record in RECORDS]
    found = [b"\0Some text.\r\n", b"\2" + gzip.compress(b"Some text."), b"\3" + gzip.compress(b"".join(lines))]
    for table in {"text": ["a", None, "b"]}, {"messages": [CHAT]}:
        pyarrow.parquet.write_table(pyarrow.table(table), sink := pyarrow.BufferOutputStream(), store_schema=False)
        found.append(b"\4" + sink.getvalue().to_pybytes())
    return found + [b"\1" + line for line in lines]


def main(folder: Path) -> None:
    tokenizer = tiny_tokenizer()

    def read(data: bytes) -> None:
        file = folder / NAMES[sum(data[:1]) % len(NAMES)]
        file.write_bytes(data[1:])
        try:
            passages = calibration.Passages(file)
            rows = calibration.rows_from_passages(passages, tokenizer, rows=2, length=32, vocabulary=VOCABULARY, seed=0)
        except TailbiteError as error:
            assert "\n" not in str(error)
        else:
            assert 0 < rows.calibration.numel() <= 64

    for module in calibration, records:
        for function in (*vars(module).values(), *vars(calibration.Passages).values()):
            if hasattr(function, "__code__") and function.__module__ == module.__name__:
                atheris.instrument_func(function)
    (corpus := folder / "corpus").mkdir()
    for number, seed in enumerate(seeds()):
        (corpus / str(number)).write_bytes(seed)
    atheris.Setup([*sys.argv, str(corpus)], read)
    atheris.Fuzz()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
