"""The transports by name, in the order in which `auto` tries them."""

from feedline._transport.base import Transport
from feedline._transport.cuda import Cuda
from feedline._transport.grpc import Grpc
from feedline._transport.shm import Shm
from feedline._transport.tcp.transport import Tcp

TRANSPORTS: dict[str, Transport] = {transport.name: transport for transport in (Cuda(), Shm(), Tcp(), Grpc())}
