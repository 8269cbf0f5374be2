"""What the tests of CSV and Parquet tables share."""

import feedline
from feedline import fn
from feedline_server.data.listing.snapshot import dump_snapshot, load_snapshot
from feedline_server.data.storage.roots import Roots
from feedline_server.engine.compile.checked_graph import CheckedGraph
from feedline_server.engine.compile.dataset import list_dataset


def pipeline_of(path, batch_size=1, **options):
    results = fn.readers.table(path=path, **options, name="table")
    pipeline = feedline.Pipeline(batch_size, num_threads=2, seed=0)
    pipeline.set_outputs(*(results if isinstance(results, list) else [results]))
    return pipeline


def reader_of(root, path, **options):
    """The reader as the control plane has it: with a listing that has been stored."""
    document = pipeline_of(path, **options).to_dict()
    graph = CheckedGraph(document)
    graph.learn(load_snapshot(dump_snapshot(list_dataset(CheckedGraph(document), Roots([root])), compress=False)))
    return graph.readers[0]


def epoch(path, **options):
    """For each output, all samples in order."""
    count = pipeline_of(path, **options).epoch_size("table")
    return [list(output) for output in pipeline_of(path, count, **options).run()]


def column(path, name, **options):
    """The type and the values of one column of labels."""
    (samples,) = epoch(path, label_columns=[name], **options)
    return samples[0].dtype.name, [sample.tolist() for sample in samples]
