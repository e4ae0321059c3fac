"""JAX's key-value store as a storage, reached through a thread of the rank."""

from __future__ import annotations

import errno
import os
from concurrent.futures import ThreadPoolExecutor

from allranks.protocol.channel import Channel
from allranks.protocol.key_values import KeyValueAction, KeyValueReply, KeyValueRequest
from allranks.trace.storage.interface import FileInfo, FolderListing, Storage

_REPLY_SECONDS = 5.0
_ERRORS = {"NOT_FOUND": errno.ENOENT, "ALREADY_EXISTS": errno.EEXIST}


class KeyValueStorage(Storage):
    """Files have no versions here, and a listing fetches all that lies below its folder.

    No reply comes while the rank is frozen or something holds its GIL, or while process 0 is frozen. So a thread talks
    to the rank, and callers give up with a TimeoutError.
    """

    def __init__(self, rank: Channel) -> None:
        self._rank = rank
        self._talker = ThreadPoolExecutor(max_workers=1)

    def read(self, key: str, offset: int = 0, length: int | None = None) -> bytes:
        value = self._request("get", key)[key]
        return value[offset:][:length]

    def list(self, folder: str, prefix: str = "") -> FolderListing:
        values = self._request("list", folder)
        if not values:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), self.describe(folder))
        files, folders = {}, set()
        for key, value in values.items():
            name, is_deeper, _ = key.removeprefix(f"{folder}/").partition("/")
            if not name.startswith(prefix):
                continue
            if is_deeper:
                folders.add(name)
            else:
                files[name] = FileInfo(len(value), modified=0.0)
        return FolderListing(files, sorted(folders))

    def info(self, key: str) -> FileInfo:
        return FileInfo(len(self.read(key)), modified=0.0)

    def put(self, key: str, data: bytes) -> None:
        self._request("set", key, data)

    def create(self, key: str, data: bytes) -> bool:
        try:
            self._request("create", key, data)
        except FileExistsError:
            return False
        return True

    def delete(self, key: str) -> None:
        self._request("delete", key)

    def describe(self, key: str) -> str:
        return f"{key} in JAX's key-value store"

    def close(self) -> None:
        """Let the rank's thread end. Later requests fail."""
        self._rank.hang_up()

    def _request(self, action: KeyValueAction, key: str, value: bytes = b"") -> dict[str, bytes]:
        try:
            pending = self._talker.submit(self._exchange, KeyValueRequest(action, key, value))
        except RuntimeError:
            raise OSError(errno.ESHUTDOWN, "the agent is ending") from None
        try:
            reply = pending.result(_REPLY_SECONDS)
        except EOFError:
            raise OSError(errno.EPIPE, "the rank has gone") from None
        finally:
            pending.cancel()
        if reply.error:
            status, _, _ = reply.error.partition(":")
            raise OSError(_ERRORS.get(status, errno.EIO), status, self.describe(key))
        return reply.values

    def _exchange(self, request: KeyValueRequest) -> KeyValueReply:
        self._rank.send(request)
        return self._rank.receive(KeyValueReply)
