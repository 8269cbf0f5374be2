from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Transport(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    TRANSPORT_UNSPECIFIED: _ClassVar[Transport]
    TRANSPORT_CUDA: _ClassVar[Transport]
    TRANSPORT_SHM: _ClassVar[Transport]
    TRANSPORT_GRPC: _ClassVar[Transport]
    TRANSPORT_TCP: _ClassVar[Transport]

class OnError(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    ON_ERROR_UNSPECIFIED: _ClassVar[OnError]
    ON_ERROR_SKIP: _ClassVar[OnError]
    ON_ERROR_LIST: _ClassVar[OnError]

class Suspicion(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    SUSPICION_UNSPECIFIED: _ClassVar[Suspicion]
    SUSPICION_HOST: _ClassVar[Suspicion]
    SUSPICION_DEVICE: _ClassVar[Suspicion]
TRANSPORT_UNSPECIFIED: Transport
TRANSPORT_CUDA: Transport
TRANSPORT_SHM: Transport
TRANSPORT_GRPC: Transport
TRANSPORT_TCP: Transport
ON_ERROR_UNSPECIFIED: OnError
ON_ERROR_SKIP: OnError
ON_ERROR_LIST: OnError
SUSPICION_UNSPECIFIED: Suspicion
SUSPICION_HOST: Suspicion
SUSPICION_DEVICE: Suspicion

class FeedRequest(_message.Message):
    __slots__ = ("open", "start", "fetch", "cancel", "release")
    OPEN_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    FETCH_FIELD_NUMBER: _ClassVar[int]
    CANCEL_FIELD_NUMBER: _ClassVar[int]
    RELEASE_FIELD_NUMBER: _ClassVar[int]
    open: Open
    start: Start
    fetch: Fetch
    cancel: Cancel
    release: Release
    def __init__(self, open: _Optional[_Union[Open, _Mapping]] = ..., start: _Optional[_Union[Start, _Mapping]] = ..., fetch: _Optional[_Union[Fetch, _Mapping]] = ..., cancel: _Optional[_Union[Cancel, _Mapping]] = ..., release: _Optional[_Union[Release, _Mapping]] = ...) -> None: ...

class FeedResponse(_message.Message):
    __slots__ = ("opened", "batch", "failure")
    OPENED_FIELD_NUMBER: _ClassVar[int]
    BATCH_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    opened: Opened
    batch: Batch
    failure: Failure
    def __init__(self, opened: _Optional[_Union[Opened, _Mapping]] = ..., batch: _Optional[_Union[Batch, _Mapping]] = ..., failure: _Optional[_Union[Failure, _Mapping]] = ...) -> None: ...

class Open(_message.Message):
    __slots__ = ("pipeline", "version", "transports", "on_error", "digest")
    PIPELINE_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    TRANSPORTS_FIELD_NUMBER: _ClassVar[int]
    ON_ERROR_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    pipeline: str
    version: str
    transports: _containers.RepeatedScalarFieldContainer[Transport]
    on_error: OnError
    digest: str
    def __init__(self, pipeline: _Optional[str] = ..., version: _Optional[str] = ..., transports: _Optional[_Iterable[_Union[Transport, str]]] = ..., on_error: _Optional[_Union[OnError, str]] = ..., digest: _Optional[str] = ...) -> None: ...

class Opened(_message.Message):
    __slots__ = ("offers", "socket_path", "gpu_uuid", "credits", "spare_slots", "ready")
    OFFERS_FIELD_NUMBER: _ClassVar[int]
    SOCKET_PATH_FIELD_NUMBER: _ClassVar[int]
    GPU_UUID_FIELD_NUMBER: _ClassVar[int]
    CREDITS_FIELD_NUMBER: _ClassVar[int]
    SPARE_SLOTS_FIELD_NUMBER: _ClassVar[int]
    READY_FIELD_NUMBER: _ClassVar[int]
    offers: _containers.RepeatedCompositeFieldContainer[Offer]
    socket_path: str
    gpu_uuid: str
    credits: int
    spare_slots: int
    ready: bool
    def __init__(self, offers: _Optional[_Iterable[_Union[Offer, _Mapping]]] = ..., socket_path: _Optional[str] = ..., gpu_uuid: _Optional[str] = ..., credits: _Optional[int] = ..., spare_slots: _Optional[int] = ..., ready: bool = ...) -> None: ...

class Offer(_message.Message):
    __slots__ = ("transport", "probe", "refusal", "port", "greeting")
    TRANSPORT_FIELD_NUMBER: _ClassVar[int]
    PROBE_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    PORT_FIELD_NUMBER: _ClassVar[int]
    GREETING_FIELD_NUMBER: _ClassVar[int]
    transport: Transport
    probe: Segment
    refusal: str
    port: int
    greeting: bytes
    def __init__(self, transport: _Optional[_Union[Transport, str]] = ..., probe: _Optional[_Union[Segment, _Mapping]] = ..., refusal: _Optional[str] = ..., port: _Optional[int] = ..., greeting: _Optional[bytes] = ...) -> None: ...

class Start(_message.Message):
    __slots__ = ("transport",)
    TRANSPORT_FIELD_NUMBER: _ClassVar[int]
    transport: Transport
    def __init__(self, transport: _Optional[_Union[Transport, str]] = ...) -> None: ...

class Fetch(_message.Message):
    __slots__ = ("ticket", "seed", "epoch", "start", "count", "padding", "pad_position", "suspicion", "report", "suspects", "rest")
    TICKET_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    PADDING_FIELD_NUMBER: _ClassVar[int]
    PAD_POSITION_FIELD_NUMBER: _ClassVar[int]
    SUSPICION_FIELD_NUMBER: _ClassVar[int]
    REPORT_FIELD_NUMBER: _ClassVar[int]
    SUSPECTS_FIELD_NUMBER: _ClassVar[int]
    REST_FIELD_NUMBER: _ClassVar[int]
    ticket: int
    seed: int
    epoch: int
    start: int
    count: int
    padding: int
    pad_position: int
    suspicion: Suspicion
    report: Report
    suspects: _containers.RepeatedScalarFieldContainer[int]
    rest: _containers.RepeatedCompositeFieldContainer[Positions]
    def __init__(self, ticket: _Optional[int] = ..., seed: _Optional[int] = ..., epoch: _Optional[int] = ..., start: _Optional[int] = ..., count: _Optional[int] = ..., padding: _Optional[int] = ..., pad_position: _Optional[int] = ..., suspicion: _Optional[_Union[Suspicion, str]] = ..., report: _Optional[_Union[Report, _Mapping]] = ..., suspects: _Optional[_Iterable[int]] = ..., rest: _Optional[_Iterable[_Union[Positions, _Mapping]]] = ...) -> None: ...

class Positions(_message.Message):
    __slots__ = ("epoch", "start", "length")
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    epoch: int
    start: int
    length: int
    def __init__(self, epoch: _Optional[int] = ..., start: _Optional[int] = ..., length: _Optional[int] = ...) -> None: ...

class Report(_message.Message):
    __slots__ = ("loader", "host", "rank", "world_size", "batch_size", "epoch", "seconds", "samples_per_second", "wait_share", "queue_fill", "busy", "limit", "has_all_workers")
    class BusyEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    LOADER_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    WORLD_SIZE_FIELD_NUMBER: _ClassVar[int]
    BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
    WAIT_SHARE_FIELD_NUMBER: _ClassVar[int]
    QUEUE_FILL_FIELD_NUMBER: _ClassVar[int]
    BUSY_FIELD_NUMBER: _ClassVar[int]
    LIMIT_FIELD_NUMBER: _ClassVar[int]
    HAS_ALL_WORKERS_FIELD_NUMBER: _ClassVar[int]
    loader: str
    host: str
    rank: int
    world_size: int
    batch_size: int
    epoch: int
    seconds: float
    samples_per_second: float
    wait_share: float
    queue_fill: float
    busy: _containers.ScalarMap[str, float]
    limit: str
    has_all_workers: bool
    def __init__(self, loader: _Optional[str] = ..., host: _Optional[str] = ..., rank: _Optional[int] = ..., world_size: _Optional[int] = ..., batch_size: _Optional[int] = ..., epoch: _Optional[int] = ..., seconds: _Optional[float] = ..., samples_per_second: _Optional[float] = ..., wait_share: _Optional[float] = ..., queue_fill: _Optional[float] = ..., busy: _Optional[_Mapping[str, float]] = ..., limit: _Optional[str] = ..., has_all_workers: bool = ...) -> None: ...

class Cancel(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Release(_message.Message):
    __slots__ = ("slot",)
    SLOT_FIELD_NUMBER: _ClassVar[int]
    slot: int
    def __init__(self, slot: _Optional[int] = ...) -> None: ...

class Segment(_message.Message):
    __slots__ = ("id", "size", "secret")
    ID_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    SECRET_FIELD_NUMBER: _ClassVar[int]
    id: int
    size: int
    secret: bytes
    def __init__(self, id: _Optional[int] = ..., size: _Optional[int] = ..., secret: _Optional[bytes] = ...) -> None: ...

class Batch(_message.Message):
    __slots__ = ("ticket", "slot", "segment", "size", "outputs", "indices", "mask", "times", "leaving", "bad_samples", "mismatches", "suspects")
    TICKET_FIELD_NUMBER: _ClassVar[int]
    SLOT_FIELD_NUMBER: _ClassVar[int]
    SEGMENT_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    INDICES_FIELD_NUMBER: _ClassVar[int]
    MASK_FIELD_NUMBER: _ClassVar[int]
    TIMES_FIELD_NUMBER: _ClassVar[int]
    LEAVING_FIELD_NUMBER: _ClassVar[int]
    BAD_SAMPLES_FIELD_NUMBER: _ClassVar[int]
    MISMATCHES_FIELD_NUMBER: _ClassVar[int]
    SUSPECTS_FIELD_NUMBER: _ClassVar[int]
    ticket: int
    slot: int
    segment: Segment
    size: int
    outputs: _containers.RepeatedCompositeFieldContainer[Output]
    indices: bytes
    mask: bytes
    times: StageTimes
    leaving: bool
    bad_samples: _containers.RepeatedCompositeFieldContainer[BadSample]
    mismatches: _containers.RepeatedScalarFieldContainer[int]
    suspects: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, ticket: _Optional[int] = ..., slot: _Optional[int] = ..., segment: _Optional[_Union[Segment, _Mapping]] = ..., size: _Optional[int] = ..., outputs: _Optional[_Iterable[_Union[Output, _Mapping]]] = ..., indices: _Optional[bytes] = ..., mask: _Optional[bytes] = ..., times: _Optional[_Union[StageTimes, _Mapping]] = ..., leaving: bool = ..., bad_samples: _Optional[_Iterable[_Union[BadSample, _Mapping]]] = ..., mismatches: _Optional[_Iterable[int]] = ..., suspects: _Optional[_Iterable[int]] = ...) -> None: ...

class BadSample(_message.Message):
    __slots__ = ("row", "index", "name", "reason")
    ROW_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    row: int
    index: int
    name: bytes
    reason: str
    def __init__(self, row: _Optional[int] = ..., index: _Optional[int] = ..., name: _Optional[bytes] = ..., reason: _Optional[str] = ...) -> None: ...

class StageTimes(_message.Message):
    __slots__ = ("storage_seconds", "host_seconds", "launch_seconds", "kernel_seconds", "period_seconds", "host_lanes", "kernel_lanes", "on_gpu", "python")
    STORAGE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    HOST_SECONDS_FIELD_NUMBER: _ClassVar[int]
    LAUNCH_SECONDS_FIELD_NUMBER: _ClassVar[int]
    KERNEL_SECONDS_FIELD_NUMBER: _ClassVar[int]
    PERIOD_SECONDS_FIELD_NUMBER: _ClassVar[int]
    HOST_LANES_FIELD_NUMBER: _ClassVar[int]
    KERNEL_LANES_FIELD_NUMBER: _ClassVar[int]
    ON_GPU_FIELD_NUMBER: _ClassVar[int]
    PYTHON_FIELD_NUMBER: _ClassVar[int]
    storage_seconds: float
    host_seconds: float
    launch_seconds: float
    kernel_seconds: float
    period_seconds: float
    host_lanes: int
    kernel_lanes: int
    on_gpu: bool
    python: _containers.RepeatedCompositeFieldContainer[PythonTime]
    def __init__(self, storage_seconds: _Optional[float] = ..., host_seconds: _Optional[float] = ..., launch_seconds: _Optional[float] = ..., kernel_seconds: _Optional[float] = ..., period_seconds: _Optional[float] = ..., host_lanes: _Optional[int] = ..., kernel_lanes: _Optional[int] = ..., on_gpu: bool = ..., python: _Optional[_Iterable[_Union[PythonTime, _Mapping]]] = ...) -> None: ...

class PythonTime(_message.Message):
    __slots__ = ("name", "seconds", "lanes")
    NAME_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    LANES_FIELD_NUMBER: _ClassVar[int]
    name: str
    seconds: float
    lanes: int
    def __init__(self, name: _Optional[str] = ..., seconds: _Optional[float] = ..., lanes: _Optional[int] = ...) -> None: ...

class Output(_message.Message):
    __slots__ = ("dtype", "offset", "ndim", "shapes")
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    NDIM_FIELD_NUMBER: _ClassVar[int]
    SHAPES_FIELD_NUMBER: _ClassVar[int]
    dtype: str
    offset: int
    ndim: int
    shapes: bytes
    def __init__(self, dtype: _Optional[str] = ..., offset: _Optional[int] = ..., ndim: _Optional[int] = ..., shapes: _Optional[bytes] = ...) -> None: ...

class Failure(_message.Message):
    __slots__ = ("ticket", "type", "message", "mismatches", "suspects")
    TICKET_FIELD_NUMBER: _ClassVar[int]
    TYPE_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    MISMATCHES_FIELD_NUMBER: _ClassVar[int]
    SUSPECTS_FIELD_NUMBER: _ClassVar[int]
    ticket: int
    type: str
    message: str
    mismatches: _containers.RepeatedScalarFieldContainer[int]
    suspects: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, ticket: _Optional[int] = ..., type: _Optional[str] = ..., message: _Optional[str] = ..., mismatches: _Optional[_Iterable[int]] = ..., suspects: _Optional[_Iterable[int]] = ...) -> None: ...

class ReadRequest(_message.Message):
    __slots__ = ("secret", "offset", "size")
    SECRET_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    secret: bytes
    offset: int
    size: int
    def __init__(self, secret: _Optional[bytes] = ..., offset: _Optional[int] = ..., size: _Optional[int] = ...) -> None: ...

class ReadResponse(_message.Message):
    __slots__ = ("data",)
    DATA_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    def __init__(self, data: _Optional[bytes] = ...) -> None: ...

class RunRequest(_message.Message):
    __slots__ = ("data", "call")
    DATA_FIELD_NUMBER: _ClassVar[int]
    CALL_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    call: Call
    def __init__(self, data: _Optional[bytes] = ..., call: _Optional[_Union[Call, _Mapping]] = ...) -> None: ...

class RunResponse(_message.Message):
    __slots__ = ("data", "accepted", "batch")
    DATA_FIELD_NUMBER: _ClassVar[int]
    ACCEPTED_FIELD_NUMBER: _ClassVar[int]
    BATCH_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    accepted: Accepted
    batch: Batch
    def __init__(self, data: _Optional[bytes] = ..., accepted: _Optional[_Union[Accepted, _Mapping]] = ..., batch: _Optional[_Union[Batch, _Mapping]] = ...) -> None: ...

class Call(_message.Message):
    __slots__ = ("pipeline", "version", "seed", "epoch", "position", "inputs", "suspicion", "digest")
    PIPELINE_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    SUSPICION_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    pipeline: str
    version: str
    seed: int
    epoch: int
    position: int
    inputs: _containers.RepeatedCompositeFieldContainer[Input]
    suspicion: Suspicion
    digest: str
    def __init__(self, pipeline: _Optional[str] = ..., version: _Optional[str] = ..., seed: _Optional[int] = ..., epoch: _Optional[int] = ..., position: _Optional[int] = ..., inputs: _Optional[_Iterable[_Union[Input, _Mapping]]] = ..., suspicion: _Optional[_Union[Suspicion, str]] = ..., digest: _Optional[str] = ...) -> None: ...

class Input(_message.Message):
    __slots__ = ("name", "dtype", "ndim", "layout", "rows", "size")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    NDIM_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    name: str
    dtype: str
    ndim: int
    layout: str
    rows: int
    size: int
    def __init__(self, name: _Optional[str] = ..., dtype: _Optional[str] = ..., ndim: _Optional[int] = ..., layout: _Optional[str] = ..., rows: _Optional[int] = ..., size: _Optional[int] = ...) -> None: ...

class Accepted(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ActivityRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ActivityResponse(_message.Message):
    __slots__ = ("compiling",)
    COMPILING_FIELD_NUMBER: _ClassVar[int]
    compiling: bool
    def __init__(self, compiling: bool = ...) -> None: ...
