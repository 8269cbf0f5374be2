"""The helper process. It passes one stream's messages between the trainer and a worker.

If the transport has a `helper_reader`, it also reads each batch into a slot of its own, which the trainer maps.
Slots are made on demand, so the helper never waits for one: the stream's credits and spare slots bound them.
"""

import contextlib
import itertools
import json
import mmap
import os
import queue
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, NoReturn

import numpy as np

from feedline._arrays.span import aligned_bytes
from feedline._core import timing
from feedline._core.error_codes import encode_error
from feedline._service.endpoint import Endpoint
from feedline._transport.base import Handshake, HelperReader
from feedline._transport.helper_link import Frame, Kind, read_frames
from feedline._transport.link import DirectLink, ending_of
from feedline._transport.memfd import sealed_memfd
from feedline._transport.registry import TRANSPORTS
from feedline.errors import UnavailableError
from feedline.v1 import worker_pb2 as wire

_OWNER = "the loader's helper process"
_WATCH_SECONDS = 0.5


@dataclass(frozen=True)
class _Slot:
    number: int
    segment: wire.Segment
    memory: np.ndarray


class _Slots:
    def __init__(self, descriptors: socket.socket) -> None:
        self._descriptors = descriptors
        self._slots: dict[int, _Slot] = {}
        self._free: list[int] = []
        self._segment_ids = itertools.count(1)

    def acquire(self, nbytes: int) -> _Slot:
        """Only one thread may call this. The trainer must hear of every slot that it returns, and in that order."""
        number = self._free.pop() if self._free else len(self._slots)
        slot = self._slots.get(number)
        if slot is None or len(slot.memory) < nbytes:
            size = max(nbytes if slot is None else nbytes + nbytes // 4, mmap.PAGESIZE)
            descriptor = sealed_memfd(size, _OWNER)
            memory = np.frombuffer(mmap.mmap(descriptor, size), np.uint8)
            socket.send_fds(self._descriptors, [b"\0"], [descriptor])
            os.close(descriptor)
            slot = self._slots[number] = _Slot(number, wire.Segment(id=next(self._segment_ids), size=size), memory)
        return slot

    def release(self, number: int) -> None:
        self._free.append(number)


class _Answer(NamedTuple):
    response: wire.FeedResponse
    began: float = 0.0
    reading: tuple[_Slot, Callable[[], None]] | None = None


class _Helper:
    def __init__(self, timeout: float, messages: socket.socket, descriptors: socket.socket) -> None:
        self._frames = read_frames(messages.makefile("rb"))
        self._endpoint = Endpoint.unpack(next(self._frames).body)
        self._timeout = timeout
        self._messages = messages
        self._sending = threading.Lock()
        self._slots = _Slots(descriptors)
        self._opened = wire.Opened()
        self._reader: HelperReader | None = None
        self._link = DirectLink(self._endpoint, self._cancel_reads)
        self._answers = queue.SimpleQueue[_Answer | Exception | None]()
        self._next_ticket = self._first_wanted = 0

    def pass_requests(self) -> NoReturn:
        for frame in self._frames:
            request = wire.FeedRequest.FromString(frame.body)
            match request.WhichOneof("kind"):
                case None:
                    self._link.ask_activity(lambda is_compiling: self._send(Frame(Kind.ACTIVITY, bytes(is_compiling))))
                    continue
                case "start":
                    self._reader = self._reader_for(request.start.transport)
                case "fetch":
                    self._next_ticket = request.fetch.ticket + 1
                case "cancel":
                    self._first_wanted = self._next_ticket
                case "release" if self._reader:
                    self._slots.release(request.release.slot)
                    continue
            self._link.outbox.put(request)
        os._exit(0)

    def start_reads(self) -> None:
        try:
            for response, _ in self._link.responses():
                batch = response.batch
                if response.HasField("opened"):
                    self._opened = response.opened
                if not (self._reader and response.HasField("batch")):
                    self._answers.put(_Answer(response))
                elif batch.ticket < self._first_wanted:
                    self._release(batch)
                else:
                    began, slot = time.perf_counter(), self._slots.acquire(batch.size)
                    self._answers.put(_Answer(response, began, (slot, self._reader.start(batch, slot.memory))))
            self._answers.put(None)
        except Exception as error:
            self._answers.put(error)

    def pass_answers(self) -> None:
        ended = 0.0
        try:
            while isinstance(answer := self._answers.get(), _Answer):
                seconds, batch = 0.0, answer.response.batch
                if answer.reading:
                    slot, finish = answer.reading
                    finish()
                    self._release(batch)
                    batch.slot = slot.number
                    batch.segment.CopyFrom(slot.segment)
                    began, ended = max(answer.began, ended), time.perf_counter()  # reads overlap, and count once
                    seconds = ended - began
                self._send(Frame(Kind.MESSAGE, answer.response.SerializeToString(), seconds))
        except UnavailableError as error:
            answer = self._stream_error() or error
        except Exception as error:
            answer = error
        kind, message = encode_error(ending_of(self._endpoint.address, answer))
        try:
            self._send(Frame(Kind.ENDING, wire.Failure(type=kind, message=message).SerializeToString()))
        finally:
            os._exit(0)

    def _send(self, frame: Frame) -> None:
        with self._sending, contextlib.suppress(ConnectionError):  # the trainer has gone, and this process soon ends
            self._messages.sendall(frame.pack())

    def _reader_for(self, number: wire.Transport) -> HelperReader | None:
        (transport,) = (each for each in TRANSPORTS.values() if each.number == number)
        (offer,) = (each for each in self._opened.offers if each.transport == number)
        return transport.helper_reader(Handshake(self._endpoint, self._timeout, self._opened, aligned_bytes), offer)

    def _stream_error(self) -> Exception | None:
        """The stream's own error, if it ends with one, says why a batch has gone."""
        self._link.outbox.put(None)
        while isinstance(answer := self._answers.get(), _Answer):
            pass
        return answer

    def _cancel_reads(self) -> None:
        if self._reader:
            self._reader.cancel()

    def _release(self, batch: wire.Batch) -> None:
        self._link.outbox.put(wire.FeedRequest(release=wire.Release(slot=batch.slot)))


def main(waits: str, timeout: str, trainer: str, messages: str, descriptors: str) -> NoReturn:
    vars(timing).update(json.loads(waits))
    os.close(sealed_memfd(mmap.PAGESIZE, _OWNER))  # a sandbox may forbid it, and the trainer can still do without us
    to_trainer = socket.socket(fileno=int(messages))
    helper = _Helper(float(timeout), to_trainer, socket.socket(fileno=int(descriptors)))
    to_trainer.sendall(Frame(Kind.READY).pack())
    for loop in (helper.pass_requests, helper.start_reads, helper.pass_answers):
        threading.Thread(target=loop, daemon=True).start()
    # A killed trainer's socket stays open while a child that it forked lives on.
    while os.getppid() == int(trainer):
        time.sleep(_WATCH_SECONDS)
    os._exit(0)
