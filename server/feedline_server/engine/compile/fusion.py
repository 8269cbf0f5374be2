"""Rewrites that save passes over memory and leave every byte of the result as it was."""

import copy
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from feedline_server.graph.declaration import Operator
from feedline_server.ops.cast import Cast
from feedline_server.ops.decoders.image import DecodeImage
from feedline_server.ops.elementwise.base import Elementwise, Fused
from feedline_server.ops.image.base import Chain, ImageOperator, Stage
from feedline_server.ops.torchvision.crops import MappedCrop
from feedline_server.ops.torchvision.decoder import DecodePilImage
from feedline_server.ops.video.pixels import VideoOperator
from feedline_server.ops.video.steps import steps_for

# Compiling takes longer than in proportion to an expression's length.
_MOST_FUSED = 64


def fuse_decoder_crops(operators: Sequence[Operator], outputs: Sequence[str]) -> list[Operator]:
    """A decoder whose images go only to one of torchvision's crops, without padding, decodes just the window."""
    readers = _count_readers(operators, outputs)
    decoders = {op.node.outputs[0]: op for op in operators if isinstance(op, DecodeImage | DecodePilImage)}
    result = list(operators)
    for crop in operators:
        if not isinstance(crop, MappedCrop) or crop.fill is not None:
            continue
        source = crop.node.inputs[0]
        if source in decoders and readers[source] == 1:
            result.remove(decoder := decoders[source])
            result[result.index(crop)] = fused = copy.copy(decoder)
            label = f"{decoder.node.label} + {crop.node.label}"
            vars(fused).update(node=replace(decoder.node, label=label, outputs=crop.node.outputs), windows=crop.windows)
    return result


def fuse_image_chains(operators: Sequence[Operator], outputs: Sequence[str]) -> list[Operator]:
    """crop -> resize -> pad -> flip -> crop_mirror_normalize -> cast, or any part of it, becomes one operator."""
    readers = _count_readers(operators, outputs)
    # A chain is filed under its last member, so that it runs after the arguments of all of them are ready.
    chains: dict[str, list[ImageOperator | Cast]] = {}
    absorbed: set[Operator] = set()
    for op in operators:
        if not isinstance(op, ImageOperator | Cast):
            continue
        source = op.node.inputs[0]
        chain = chains.get(source, [])
        if chain and readers[source] == 1 and _may_follow(op, chain):
            absorbed.add(chain[-1])
            chains[op.node.outputs[0]] = [*chain, op]
        elif isinstance(op, ImageOperator):
            chains[op.node.outputs[0]] = [op]
    return [
        Chain(chain) if len(chain := chains.get(op.node.outputs[0], [])) > 1 else op
        for op in operators
        if op not in absorbed
    ]


def fuse_video_frames(operators: Sequence[Operator], outputs: Sequence[str]) -> list[Operator]:
    """A kernel converts a video's frames. If they go only to a Mapping, it gets just the part which that reads."""
    readers = _count_readers(operators, outputs)
    mappings = {op.node.inputs[0]: op for op in operators if isinstance(op, ImageOperator | Chain)}
    replaced: dict[Operator, list[Operator]] = {}
    for video in operators:
        if not isinstance(video, VideoOperator):
            continue
        frames = video.node.outputs[0]
        if (mapped := mappings.get(frames)) and readers[frames] == len(mapped.node.inputs) == 1:
            # Decoding waits for the Mapping's arguments.
            read, replaced[mapped] = steps_for(video, mapped)
            replaced[video] = [read]
        else:
            read, rest = steps_for(video, None)
            replaced[video] = [read, *rest]
    return [step for op in operators for step in replaced.get(op, [op])]


def fuse_expressions(operators: Sequence[Operator], outputs: Sequence[str]) -> list[Operator]:
    """Arithmetic and casts whose results feed only one another become one operator."""
    # A group is filed under the member whose result leaves it. None stands for any reader that is not in a group.
    groups: dict[Operator, list[Elementwise]] = {}
    readers: dict[str, set[Operator | None]] = defaultdict(set, {value: {None} for value in outputs})
    for op in reversed(operators):
        root = None
        if isinstance(op, Elementwise):
            root, *others = readers[op.node.outputs[0]] or [None]
            if root is None or others or len(groups[root]) == _MOST_FUSED:
                root = op
            groups.setdefault(root, []).insert(0, op)
        for value in op.node.reads:
            readers[value].add(root)
    return [
        Fused(groups[op]) if len(groups.get(op, ())) > 1 else op
        for op in operators
        if op in groups or not isinstance(op, Elementwise)
    ]


def _count_readers(operators: Sequence[Operator], outputs: Sequence[str]) -> Counter[str]:
    return Counter([*outputs, *(value for op in operators for value in op.node.reads)])


def _may_follow(op: ImageOperator | Cast, chain: Sequence[ImageOperator | Cast]) -> bool:
    first = Stage.CAST if isinstance(op, Cast) else op.first_stage
    reached = max(Stage.CAST if isinstance(member, Cast) else member.stage for member in chain)
    return first == Stage.ANYWHERE or first > reached
