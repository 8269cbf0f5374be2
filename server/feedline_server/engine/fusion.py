"""Rewrites that save passes over memory and leave every byte of the result as it was."""

from collections import Counter
from collections.abc import Sequence

from feedline_server.graph.declaration import Operator
from feedline_server.ops.cast import Cast
from feedline_server.ops.image.base import Chain, ImageOperator, Stage


def fuse_image_chains(operators: Sequence[Operator], outputs: Sequence[str]) -> list[Operator]:
    """crop -> resize -> flip -> crop_mirror_normalize -> cast, or any part of it, becomes one operator."""
    readers = Counter([*outputs, *(value for op in operators for value in op.node.reads)])
    # A chain is filed under its last member, so that it runs after the arguments of all of them are ready.
    chains: dict[str, list[ImageOperator | Cast]] = {}
    absorbed: set[Operator] = set()
    for op in operators:
        if not isinstance(op, ImageOperator | Cast):
            continue
        source = op.node.inputs[0]
        chain = chains.get(source, [])
        if chain and readers[source] == 1 and (_stage(op) == Stage.ANYWHERE or _stage(op) > max(map(_stage, chain))):
            absorbed.add(chain[-1])
            chains[op.node.outputs[0]] = [*chain, op]
        elif isinstance(op, ImageOperator):
            chains[op.node.outputs[0]] = [op]
    return [
        Chain(chain) if len(chain := chains.get(op.node.outputs[0], [])) > 1 else op
        for op in operators
        if op not in absorbed
    ]


def _stage(op: ImageOperator | Cast) -> Stage:
    return Stage.CAST if isinstance(op, Cast) else op.stage
