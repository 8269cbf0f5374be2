"""The same rows in every format of table."""

import csv
import gzip
import io
import json

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq

from tests.server.data.formats.tables import epoch


def _json_lines(rows, **options):
    return "".join(json.dumps(row, **options) + "\n" for row in rows)


def _delimited(rows, **options):
    writer = csv.DictWriter(text := io.StringIO(), list(dict.fromkeys(key for row in rows for key in row)), **options)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def _binary(write, **options):
    def contents(rows):
        write(pa.Table.from_struct_array(pa.array(rows)), file := io.BytesIO(), **options)
        return file.getvalue()

    return contents


def _stream(table, file):
    with pa.ipc.new_stream(file, table.schema) as writer:
        writer.write_table(table, 3)


def _members(data):
    return b"".join(gzip.compress(data[start : start + 100_000], 1) for start in range(0, len(data), 100_000))


FORMATS = {
    "t.jsonl": lambda rows: _json_lines(rows).encode(),
    "t.json": lambda rows: ("\ufeff" + _json_lines(rows, ensure_ascii=False).replace("\n", "\r\n\r\n")).encode(),
    "wide.jsonl": lambda rows: _json_lines(rows, ensure_ascii=False).replace("/", "\\/").encode("utf-16"),
    "t.jsonl.gz": lambda rows: _members(_json_lines(rows).encode()),
    "t.csv": lambda rows: _delimited(rows).encode(),
    "wide.csv": lambda rows: ("\ufeff" + _delimited(rows, delimiter=";", quoting=csv.QUOTE_ALL)).encode("utf-16-be"),
    "t.tsv.gz": lambda rows: gzip.compress(_delimited(rows, delimiter="\t").encode("utf-8-sig"), 1),
    "t.parquet": _binary(pq.write_table, row_group_size=7),
    "zstd.parquet": _binary(pq.write_table, compression="zstd", use_dictionary=False),
    "t.arrow": _binary(_stream),
    "t.feather": _binary(pyarrow.feather.write_feather, chunksize=5),
    "zstd.feather": _binary(pyarrow.feather.write_feather, compression="zstd"),
}
ONE_OF_EACH = ["t.jsonl", "t.csv", "t.tsv.gz", "t.parquet", "t.arrow"]


def save(folder, name, rows, prefix=""):
    (path := folder / (prefix + name)).write_bytes(FORMATS[name](rows))
    return str(path)


def strings(samples):
    return [sample.tobytes().decode() for sample in samples]


def values(path, **options):
    """Of each output, as lists."""
    return [[sample.tolist() for sample in output] for output in epoch(path, **options)]
