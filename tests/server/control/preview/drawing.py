"""Draws given tensors by what their graph says of them. Nothing runs the graphs."""

import io

import numpy as np
from PIL import Image

import feedline
from feedline import fn
from feedline_server.control.preview.depiction import Depicter
from feedline_server.control.preview.lineage import trace_outputs
from feedline_server.control.preview.sheet import Tile, draw_sheet
from feedline_server.engine.compile.checked_graph import CheckedGraph

CLASSES = ["background", "cat", "dog", "fox"]


class Given:
    def __init__(self, tensors):
        self._tensors = tensors

    def shape(self, output):
        return self._tensors[output].shape

    def read(self, output):
        return self._tensors[output]

    def pick(self, output, axis, places):
        return self._tensors[output].take(places, axis)

    def head(self, output, most):
        return self._tensors[output][:most]


def drawn(nodes, *samples, layouts=()):
    """Each sample's pixels, and its depiction. What only data would show of the outputs is taken from the first."""
    pipeline = feedline.Pipeline(1)
    pipeline.set_outputs(*nodes)
    graph = CheckedGraph(pipeline.to_dict())
    samples = [[np.asarray(tensor) for tensor in sample] for sample in samples]
    outputs = graph.describe_outputs()
    for position, (output, tensor) in enumerate(zip(outputs, samples[0], strict=True)):
        if output["dtype"] is None:
            layout = layouts[position] if layouts else ""
            output |= {"dtype": tensor.dtype.name, "layout": layout, "shape": [None] * tensor.ndim}
    description = {"outputs": outputs, "classes": CLASSES, "column_classes": {"size": ["large", "small"]}}
    traced = trace_outputs(graph, description)
    depictions = [Depicter(traced, Given(sample)).depict(len(samples)) for sample in samples]
    sheet = draw_sheet([Tile(index, "name", depiction) for index, depiction in enumerate(depictions)])
    pixels = np.asarray(Image.open(io.BytesIO(sheet.png)))
    return [(pixels[y : y + h, x : x + w], each) for (x, y, w, h), each in zip(sheet.places, depictions, strict=True)]


def arrays(*tensors, layouts=()):
    return drawn([fn.readers.numpy(file_root=f"{n}") for n in range(len(tensors))], tensors, layouts=layouts)[0]
