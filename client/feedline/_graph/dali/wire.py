"""Parses the protocol buffer that DALI's `Pipeline.serialize` writes.

The message types are built here in a pool of their own, so they suit every protobuf release and cannot clash with
another copy of `dali_proto` in the process.
"""

import functools
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory

from feedline._core.schema import brief
from feedline.errors import ArgumentError

# Each field's number, type and label. Text is read as bytes, since a file's name need not be UTF-8.
_MESSAGES = {
    "PipelineDef": {
        "batch_size": (2, "int32", "required"),
        "op": (5, "OpDef", "repeated"),
        "pipe_outputs": (7, "InputOutput", "repeated"),
        "seed": (9, "int64", "optional"),
        "enable_checkpointing": (10, "bool", "optional"),
        "executor_type": (11, "int32", "optional"),
        "prefetch_queue_depth_cpu": (13, "int32", "optional"),
        "prefetch_queue_depth_gpu": (14, "int32", "optional"),
        "bytes_per_sample_hint": (15, "int64", "optional"),
    },
    "OpDef": {
        "name": (1, "bytes", "required"),
        "input": (2, "InputOutput", "repeated"),
        "output": (3, "InputOutput", "repeated"),
        "args": (4, "Argument", "repeated"),
        "inst_name": (5, "bytes", "optional"),
        "logical_id": (6, "int32", "optional"),
    },
    "InputOutput": {
        "name": (1, "bytes", "required"),
        "device": (2, "bytes", "required"),
        "is_argument_input": (3, "bool", "required"),
        "arg_name": (4, "bytes", "optional"),
        "dtype": (5, "int32", "optional"),
        "ndim": (6, "int32", "optional"),
        "layout": (7, "bytes", "optional"),
    },
    "Argument": {
        "name": (1, "bytes", "required"),
        "type": (2, "bytes", "optional"),
        "floats": (3, "float", "repeated"),
        "ints": (4, "int64", "repeated"),
        "strings": (5, "bytes", "repeated"),
        "bools": (6, "bool", "repeated"),
        "extra_args": (7, "Argument", "repeated"),
        "is_vector": (8, "bool", "required"),
    },
}
_FIELD_OF_TYPE = {b"float": "floats", b"int64": "ints", b"string": "strings", b"bool": "bools"}


def is_dali_pipeline(data: bytes) -> bool:
    """It starts with the tag of `num_threads` or of `batch_size`, as no JSON does in any encoding."""
    return data[:1] in (b"\x08", b"\x10")


def damaged(why: str) -> ArgumentError:
    return ArgumentError(
        f"the pipeline starts like one that DALI serialized, but is cut short or damaged: {why}. "
        "Serialize it again, and copy it as binary data."
    )


def parse(data: bytes) -> Any:
    """The `PipelineDef`."""
    pipeline = _pipeline_type()()
    try:
        pipeline.ParseFromString(data)
    except (message.DecodeError, RecursionError):
        raise damaged(f"its {len(data):,} bytes are no protocol buffer") from None
    if not pipeline.IsInitialized():
        raise damaged("a required field is missing")
    if not pipeline.op or not pipeline.pipe_outputs:
        raise damaged("it has no outputs" if pipeline.op else "it has no operators")
    # A cut between two fields still parses, and could lose outputs or the seed. But a DALI that notes each operator's
    # module ends the file with one of these.
    last = "bytes_per_sample_hint" if pipeline.HasField("executor_type") else "enable_checkpointing"
    if not pipeline.HasField(last) and any(arg.name == b"_module" for op in pipeline.op for arg in op.args):
        raise damaged("the settings at its end are missing")
    return pipeline


def text(field: bytes) -> str:
    return field.decode(errors="surrogateescape")


def value_of(argument: Any) -> Any:
    """A number, a string, a list of them or, for the features of a TFRecord, a list of dictionaries."""
    return list(map(_item, argument.extra_args)) if argument.is_vector else _item(argument)


def _item(argument: Any) -> Any:
    if argument.type == b"TFRecord":
        return {text(part.name): _values(part) for part in argument.extra_args}
    if len(values := _values(argument)) != 1:
        raise damaged(f"the argument {brief(text(argument.name))} has {len(values)} values in place of one")
    return values[0]


def _values(argument: Any) -> list[Any]:
    if argument.type not in _FIELD_OF_TYPE:
        return []
    values = getattr(argument, _FIELD_OF_TYPE[argument.type])
    if argument.type == b"float":
        return list(map(_as_written, values))
    return list(map(text, values) if argument.type == b"string" else values)


def _as_written(number: float) -> float:
    """The shortest decimal of a float32: 0.1, and not 0.10000000149. That of the largest would be out of range."""
    return float(np.format_float_scientific(np.float32(number))) if abs(number) < 1e38 else number


@functools.cache
def _pipeline_type() -> type[Any]:
    kinds = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="dali.proto", package="dali_proto")
    for name, fields in _MESSAGES.items():
        declared = file.message_type.add(name=name)
        for key, (number, kind, label) in fields.items():
            field = declared.field.add(name=key, number=number, label=getattr(kinds, f"LABEL_{label.upper()}"))
            if kind in _MESSAGES:
                field.type, field.type_name = kinds.TYPE_MESSAGE, f".dali_proto.{kind}"
            else:
                field.type = getattr(kinds, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(file.SerializeToString())
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("dali_proto.PipelineDef"))
