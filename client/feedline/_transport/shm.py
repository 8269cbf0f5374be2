"""The shm transport: the trainer maps the worker's slots, which are memfds."""

from feedline._transport.base import Handshake, Receiver, Transport
from feedline._transport.segments import worker_segments
from feedline.v1 import worker_pb2 as wire


class Shm(Transport):
    name, number = "shm", wire.TRANSPORT_SHM

    def receiver(self, handshake: Handshake, offer: wire.Offer) -> Receiver:
        return worker_segments(handshake, offer)
