"""The tf.data graph of a FeedlineDataset, in which TensorFlow holds each iterator's place and so can save it.

An iterator draws a number when it is made, and exchanges that for a ticket when it is first read. `flat_map` stores the
ticket and opens a reader with it, and does so again on a restore. `scan` stores the place, which the reader gives with
each batch. tf.data saves what lies in its own buffers, so prefetching changes nothing.
"""

import functools
import itertools
import math
import weakref
from typing import Any

import numpy as np
import tensorflow as tf

from feedline._arrays.span import aligned_bytes
from feedline._core.order import Place, RowIterator, Run
from feedline.plugin.tf._batches import Batches, Batching
from feedline.plugin.tf._exit import gate
from feedline.plugin.tf._signature import Signature
from feedline.plugin.tf._tickets import Ticket, Tickets

# Checkpoints store these: the step, the epochs since the ticket's, the offset, and the run that is left over.
_START = np.zeros(6, np.int64)
_DRAWS = 24  # for an iterator's number, so that no two get the same
_as_written = tf.autograph.experimental.do_not_convert


class _Reader:
    """One iterator's batches, from the state with which it is first called."""

    def __init__(self, plan: "Iterators", ticket: Ticket) -> None:
        self._plan, self._ticket = plan, ticket
        self._batches: Batches | None = None

    def take(self, state: np.ndarray, *inputs: np.ndarray) -> list[np.ndarray]:
        """The next state, and then the element's tensors."""
        plan, ticket = self._plan, self._ticket
        step, epochs, offset, *left_over = state.tolist()
        if self._batches is None:
            end = None if plan.epochs is None else ticket.epoch + plan.epochs
            order = RowIterator(plan.batching.schedule, ticket.seed, Place(ticket.epoch + epochs, offset), end)
            self._batches = Batches(plan.batching, order, Run(*left_over))
        batches = self._batches
        if inputs:
            batches.feed(plan.batching.source.inputs.unpack(iter(inputs)))
        element = plan.signature.element(batches.peek())
        plan.tickets.note(ticket, step)
        (epoch, offset), rest = batches.advance()
        return [np.array([step + 1, epoch - ticket.epoch, offset, *rest], np.int64), *tf.nest.flatten(element)]


class Iterators:
    """What TensorFlow's threads call."""

    def __init__(self, batching: Batching, signature: Signature, epochs: int | None) -> None:
        self.batching, self.signature, self.epochs = batching, signature, epochs
        self.tickets = Tickets(batching, epochs)
        self._specs = tf.nest.flatten(signature.element_spec)
        self._readers: dict[int, _Reader] = {}
        self._keys = itertools.count()

    def dataset(self) -> tf.data.Dataset:
        source, specs = self.batching.source, self.signature.element_spec
        steps = source.inputs.batches(source.batch_size) if source.inputs else tf.data.Dataset.from_tensors(0).repeat()
        # tf.data refuses to save an iterator that has a stateful function, which is right for an external source.
        call = functools.partial(tf.numpy_function, stateful=source.external)

        @_as_written
        def issue(number: Any) -> Any:
            return call(lambda value: gate.call(self.tickets.issue, value.tobytes().hex()), [number], tf.string)

        @_as_written
        def read(ticket: Any) -> tf.data.Dataset:
            key = call(lambda text: gate.call(self._open, text), [ticket], tf.int64)

            @_as_written
            def take(state: Any, inputs: Any) -> Any:
                arguments = [key, state, *(tf.nest.flatten(inputs) if source.inputs else ())]
                given = [tf.TensorSpec((), tf.bool), tf.TensorSpec(_START.shape, tf.int64), *self._specs]
                tensors = call(self._take, arguments, [spec.dtype for spec in given])
                for tensor, spec in zip(tensors, given, strict=True):
                    tensor.set_shape(spec.shape)
                return tensors[1], (tensors[0], tf.nest.pack_sequence_as(specs, tensors[2:]))

            marked = steps.scan(_START, take).take_while(_as_written(lambda is_batch, _: is_batch))
            return marked.map(_as_written(lambda _, element: element))

        return _numbers().take(1).map(issue).flat_map(read)

    def _open(self, ticket: bytes) -> np.ndarray:
        """The reader's key. TensorFlow adopts an aligned array, and lets go of this one when the iterator dies."""
        number, key = next(self._keys), aligned_bytes(8).view(np.int64)
        key[0], self._readers[number] = number, _Reader(self, self.tickets.use(ticket))
        weakref.finalize(key.base, self._readers.pop, number).atexit = False
        return key

    def _take(self, key: np.ndarray, *arguments: np.ndarray) -> list[Any]:
        """First comes whether there is a batch, since `scan` takes StopIteration for an error."""
        try:
            return [np.True_, *gate.call(self._readers[int(key[0])].take, *arguments)]
        except StopIteration:
            return [np.False_, _START, *map(_stand_in, self._specs)]


def _stand_in(spec: tf.TensorSpec) -> np.ndarray:
    shape = [0] if spec.shape.rank is None else [extent or 0 for extent in spec.shape]
    dtype = np.dtype(spec.dtype.as_numpy_dtype)
    # Aligned, so that its memory is never touched.
    return aligned_bytes(math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)


def _numbers() -> tf.data.Dataset:
    """Others for each iterator. `Dataset.random` would follow the global seed, and repeat them in a `tf.function`."""
    fresh: dict[str, Any] = {"seed": 0, "seed2": 0, "output_types": [tf.int64], "output_shapes": [()]}
    if tf.compat.v1.executing_eagerly_outside_functions():
        generator = tf.raw_ops.DummySeedGenerator()
        variant = tf.raw_ops.RandomDatasetV2(seed_generator=generator, rerandomize_each_iteration=True, **fresh)
    else:  # a one-shot iterator cannot capture that generator
        numbers = tf.data.experimental.to_variant(tf.data.Dataset.range(_DRAWS))
        variant = tf.raw_ops.ShuffleDataset(input_dataset=numbers, buffer_size=_DRAWS, **fresh)
    return tf.data.experimental.from_variant(variant, tf.TensorSpec((), tf.int64)).batch(_DRAWS)
