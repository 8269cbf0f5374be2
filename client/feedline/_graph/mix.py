"""`fn.readers.mix`"""

from collections.abc import Mapping, Sequence
from typing import Any

from feedline._core.schema import brief
from feedline._graph.catalogue import catalogue
from feedline._graph.nodes import DataNode, add_node, at_the_callers_line
from feedline.errors import ArgumentError

MIX = "readers.mix"
_SOURCE_ID = "source_id"


def mix(
    sources: Sequence[DataNode | Sequence[DataNode] | Mapping[str, DataNode]],
    weights: Sequence[float] | None = None,
    epoch_size: int | None = None,
    *,
    source_ids: bool = False,
    output_dtypes: Sequence[Any] | None = None,
    **options: Any,
) -> Any:
    """Take each sample from one of several readers. docs/guides/sampling.md has the rules.

    Each source has its share of every epoch to within one sample, and is gone through whole, across epochs, before any
    of it repeats. A mix is always shuffled.

    Args:
        sources: What each reader returned, or a choice of its outputs. They must match in number, type and shape.
        weights: Each source's share, relative to the others. The default is its size.
        epoch_size: The samples in an epoch. The default is the sum of the sizes of the sources whose weight is not 0.
        source_ids: Add the output `source_id`: the place of the row's source in the list, as int32 of shape [1].
        output_dtypes: A type for each output, to which the sources' are widened.
        options: Those of every reader for its order and shards, such as `seed` and `group_by`; and `name`.

    Returns:
        What a source is: a node, a list of nodes or, if all are dictionaries, a dictionary.
    """
    with at_the_callers_line("fn.readers.mix"):
        if not isinstance(sources, list | tuple) or not sources:
            raise ArgumentError(f"'sources' must be a list of what readers returned, not {brief(sources)}.")
        _refuse_arguments_of_sources(options)
        keys = next((list(source) for source in sources if isinstance(source, Mapping)), [])
        outputs = [_outputs_of(number, source, keys) for number, source in enumerate(sources)]
        for number, own in enumerate(outputs):
            if len(own) != len(outputs[0]):
                raise ArgumentError(
                    f"source {number} has {len(own)} outputs, and source 0 has {len(outputs[0])}. Choose those that "
                    "match, as in mix([(images, labels), (others, their_labels)])."
                )
        is_keyed = all(isinstance(source, Mapping) for source in sources)
        if is_keyed and source_ids and _SOURCE_ID in keys:
            raise ArgumentError(f"the sources have a '{_SOURCE_ID}' of their own. Give it another key.")
    args = {"weights": weights, "epoch_size": epoch_size, "source_ids": source_ids, "output_dtypes": output_dtypes}
    found = add_node(MIX, [node for own in outputs for node in own], options | args | {"num_outputs": len(outputs[0])})
    results = found if isinstance(found, list) else [found]
    if is_keyed:
        return dict(zip([*keys, _SOURCE_ID], results, strict=False))
    return results if isinstance(sources[0], list | tuple) else found


def _outputs_of(number: int, source: Any, keys: list[str]) -> list[DataNode]:
    if isinstance(source, Mapping):
        if set(source) != set(keys):
            raise ArgumentError(
                f"source {number} has the keys {brief(list(source))}, and an earlier one {brief(keys)}. Choose those "
                "that match, as in (features['image'], features['label'])."
            )
        source = [source[key] for key in keys]
    nodes = list(source) if isinstance(source, list | tuple) else [source]
    if not nodes or not all(isinstance(node, DataNode) for node in nodes):
        raise ArgumentError(f"source {number} must be what a reader returned, not {brief(source)}.")
    return nodes


def _refuse_arguments_of_sources(options: Mapping[str, Any]) -> None:
    own, of_a_reader = ({arg.name for arg in catalogue()[op].args} for op in (MIX, "readers.table"))
    for name in options:
        if name in of_a_reader - own:
            raise ArgumentError(f"'{name}' is an argument of a source's reader, and not of the mix.")
