"""Stands in for `mori.io`, the one-sided reads and writes of registered memory. It moves bytes over TCP.

vLLM's layouts, handshake and notifications stay real. Each range is checked against the memory that was
registered, and a transfer is complete when its call returns.
"""

import dataclasses
import enum
import io
import itertools
import json
import secrets
import socket
import socketserver
import struct
import threading
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, Self

import torch

from vrepro_backends import events

BackendType = enum.Enum("BackendType", "RDMA XGMI TCP")
PollCqMode = enum.Enum("PollCqMode", "POLLING EVENT")
StatusCode = enum.Enum("StatusCode", "SUCCESS INIT IN_PROGRESS ERR_INVALID_ARGS ERR_RDMA_OP")
_LENGTH = struct.Struct("<Q")
_LONGEST_HEADER = 1 << 28
_DONE = b"."


def _settings(*args: Any, **options: Any) -> SimpleNamespace:
    """They tune queues, which TCP does not have."""
    return SimpleNamespace(**options)


RdmaBackendConfig = XgmiBackendConfig = _settings


@dataclasses.dataclass(frozen=True)
class IOEngineConfig:
    host: str
    port: int


@dataclasses.dataclass(frozen=True)
class _Descriptor:
    def pack(self) -> bytes:
        return json.dumps(dataclasses.asdict(self)).encode()

    @classmethod
    def unpack(cls, packed: bytes) -> Self:
        return cls(**json.loads(packed))


@dataclasses.dataclass(frozen=True)
class EngineDesc(_Descriptor):
    key: str
    host: str
    port: int


@dataclasses.dataclass(frozen=True)
class MemoryDesc(_Descriptor):
    engine_key: str
    id: str
    """As with RDMA's remote key, whoever knows it may read and write the memory."""
    data: int
    size: int


@dataclasses.dataclass(frozen=True)
class TransferStatus:
    code: StatusCode = StatusCode.SUCCESS
    message: str = ""

    def Succeeded(self) -> bool:
        return self.code is StatusCode.SUCCESS

    def Failed(self) -> bool:
        return not self.Succeeded()

    def InProgress(self) -> bool:
        return False

    def Wait(self) -> None:
        pass

    def Code(self) -> StatusCode:
        return self.code

    def Message(self) -> str:
        return self.message


def _outside(memory_size: int, offsets: Sequence[int], sizes: Sequence[int]) -> tuple[int, int] | None:
    ranges = zip(offsets, sizes, strict=True)
    return next(((at, size) for at, size in ranges if at < 0 or size < 0 or at + size > memory_size), None)


def _send(
    stream: io.BufferedIOBase, memory: torch.Tensor, offsets: Sequence[int], sizes: Sequence[int]
) -> None:
    for at, size in zip(offsets, sizes, strict=True):
        stream.write(memory[at : at + size].cpu().numpy().tobytes())
    stream.flush()


def _exactly(stream: io.BufferedIOBase, size: int) -> bytes:
    if len(data := stream.read(size)) < size:
        raise ConnectionResetError("connection closed by peer")
    return data


def _receive(
    stream: io.BufferedIOBase, memory: torch.Tensor, offsets: Sequence[int], sizes: Sequence[int]
) -> None:
    for at, size in zip(offsets, sizes, strict=True):
        if size:
            with torch.inference_mode():  # A KV cache may be an inference tensor.
                memory[at : at + size] = torch.frombuffer(
                    bytearray(_exactly(stream, size)), dtype=torch.uint8
                )


class _Card(socketserver.ThreadingTCPServer):
    """The side that a network card plays: it serves peers, and the engine's own code sees nothing."""

    daemon_threads = allow_reuse_address = True
    memories: dict[str, torch.Tensor]


class _Peer(socketserver.StreamRequestHandler):
    server: _Card
    disable_nagle_algorithm = True

    def handle(self) -> None:
        try:
            while (length := _LENGTH.unpack(_exactly(self.rfile, _LENGTH.size))[0]) < _LONGEST_HEADER:
                verb, key, offsets, sizes = json.loads(_exactly(self.rfile, length))
                if _outside(len(memory := self.server.memories[key]), offsets, sizes):
                    return
                if verb == "read":
                    _send(self.wfile, memory, offsets, sizes)
                else:
                    _receive(self.rfile, memory, offsets, sizes)
                self.wfile.write(_DONE)
        except (OSError, ValueError, LookupError):
            return  # The peer went away, and its own status says so.


class _Link:
    def __init__(self, remote: EngineDesc) -> None:
        self.lock, self._remote = threading.Lock(), remote
        self._stream: Any = None

    def stream(self) -> io.BufferedIOBase:
        if not self._stream:
            with socket.create_connection((self._remote.host, self._remote.port)) as connection:
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._stream = connection.makefile("rwb")
        return self._stream

    def drop(self) -> None:
        self._stream = None


@dataclasses.dataclass(frozen=True)
class Session:
    memory: torch.Tensor
    remote: MemoryDesc
    link: _Link

    def _fault(self, verb: str, side: str, memory_size: int, at: int, size: int) -> TransferStatus:
        title = f"a MoRI-IO {verb} lies outside the registered {side} memory"
        detail = f"{size} bytes at offset {at}, of {memory_size} that are registered"
        rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
        events.memory_fault(title, detail, rank, [])
        return TransferStatus(StatusCode.ERR_INVALID_ARGS, f"{title}: {detail}")

    def _transfer(self, verb: str, *columns: Sequence[int]) -> TransferStatus:
        local, remote, sizes = ([int(value) for value in column] for column in columns)
        if not len(local) == len(remote) == len(sizes):
            return TransferStatus(StatusCode.ERR_INVALID_ARGS, "the offsets and sizes differ in number")
        for side, size, offsets in (("local", len(self.memory), local), ("remote", self.remote.size, remote)):
            if stray := _outside(size, offsets, sizes):
                return self._fault(verb, side, size, *stray)
        header = json.dumps([verb, self.remote.id, remote, sizes]).encode()
        with self.link.lock:
            try:
                stream = self.link.stream()
                stream.write(_LENGTH.pack(len(header)) + header)
                stream.flush()
                (_receive if verb == "read" else _send)(stream, self.memory, local, sizes)
                _exactly(stream, len(_DONE))
            except OSError as error:
                self.link.drop()
                return TransferStatus(StatusCode.ERR_RDMA_OP, f"the remote engine is gone: {error}")
        return TransferStatus()

    def batch_read(self, local: Sequence[int], remote: Sequence[int], sizes: Sequence[int], uid: int) -> Any:
        return self._transfer("read", local, remote, sizes)

    def batch_write(self, local: Sequence[int], remote: Sequence[int], sizes: Sequence[int], uid: int) -> Any:
        return self._transfer("write", local, remote, sizes)

    def read(self, local: int, remote: int, size: int, uid: int) -> TransferStatus:
        return self._transfer("read", [local], [remote], [size])

    def write(self, local: int, remote: int, size: int, uid: int) -> TransferStatus:
        return self._transfer("write", [local], [remote], [size])


class IOEngine:
    Session = Session

    def __init__(self, key: str, config: IOEngineConfig) -> None:
        events.unchecked(
            "A stand-in did MoRI-IO's reads and writes, each at once and over TCP: RDMA, xGMI, full queues "
            "and a missing wait for a transfer are untested."
        )
        # Peers learn the port from the descriptor. The one that vLLM chose may be taken by now.
        self._card = _Card((config.host, 0), _Peer)
        self._card.memories = {}
        self._own = EngineDesc(key, config.host, self._card.server_address[1])
        self._links: dict[str, _Link] = {}
        self._uids = itertools.count(1)
        threading.Thread(target=self._card.serve_forever, daemon=True).start()

    def create_backend(self, kind: BackendType, settings: Any = None) -> None:
        pass

    def get_engine_desc(self) -> EngineDesc:
        return self._own

    def register_remote_engine(self, remote: EngineDesc) -> None:
        self._links.setdefault(remote.key, _Link(remote))

    def register_torch_tensor(self, tensor: torch.Tensor) -> MemoryDesc:
        if not tensor.is_contiguous():
            raise RuntimeError("MoRI-IO registers only contiguous tensors")
        key = secrets.token_hex(16)
        memory = self._card.memories[key] = tensor.view(-1).view(torch.uint8)
        return MemoryDesc(self._own.key, key, tensor.data_ptr(), len(memory))

    def create_session(self, local: MemoryDesc, remote: MemoryDesc) -> Any:
        """None for memory whose engine was never registered."""
        link = self._links.get(remote.engine_key)
        return Session(self._card.memories[local.id], remote, link) if link else None

    def allocate_transfer_uid(self) -> int:
        return next(self._uids)

    def wait_all(self, statuses: Sequence[TransferStatus], timeout_ms: int = -1) -> StatusCode:
        return next((status.code for status in statuses if status.Failed()), StatusCode.SUCCESS)
