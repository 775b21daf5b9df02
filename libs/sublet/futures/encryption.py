"""Messages that only one executor and its workers can read or write.

A node learns the login of a user's task account by running one worker, and that login outlives the executor.
The key does not, so the node can neither read a later executor's tasks nor hand it something to unpickle.
"""

import os

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from sublet.futures.protocol import Reply, Request

_NONCE_BYTES = 12

_decode_request = msgspec.msgpack.Decoder(Request).decode
_decode_reply = msgspec.msgpack.Decoder(Reply).decode


def new_key() -> bytes:
    return os.urandom(32)


def nonce_of(sealed: bytes) -> bytes:
    """Names a request. A reply opens only with the name of the request that it answers."""
    return sealed[:_NONCE_BYTES]


class Cipher:
    def __init__(self, key: bytes) -> None:
        self._cipher = AESGCM(key)

    def close(self, message: Request | Reply, answering: bytes = b"") -> bytes:
        nonce = os.urandom(_NONCE_BYTES)
        return nonce + self._cipher.encrypt(nonce, msgspec.msgpack.encode(message), answering)

    def open_request(self, sealed: bytes) -> Request | None:
        plain = self._open(sealed, b"")
        return _decode_request(plain) if plain else None

    def open_reply(self, sealed: bytes, answering: bytes) -> Reply | None:
        plain = self._open(sealed, answering)
        return _decode_reply(plain) if plain else None

    def _open(self, sealed: bytes, answering: bytes) -> bytes | None:
        try:
            return self._cipher.decrypt(nonce_of(sealed), sealed[_NONCE_BYTES:], answering)
        except (InvalidTag, ValueError):
            return None
