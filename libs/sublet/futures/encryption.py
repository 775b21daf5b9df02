"""Encryption of the messages between one `Executor` and its workers.

A node that runs a worker learns the login of the user's task account, which outlives the `Executor`.
Each `Executor` has a new key, so that node cannot read a later one's tasks, or send it something to unpickle.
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
    return AESGCM.generate_key(256)


def nonce_of(encrypted: bytes) -> bytes:
    """The nonce, which identifies a request. A reply decrypts only with the nonce of its request."""
    return encrypted[:_NONCE_BYTES]


class Cipher:
    def __init__(self, key: bytes) -> None:
        self._cipher = AESGCM(key)

    def encrypt(self, message: Request | Reply, request_nonce: bytes = b"") -> bytes:
        nonce = os.urandom(_NONCE_BYTES)
        return nonce + self._cipher.encrypt(nonce, msgspec.msgpack.encode(message), request_nonce)

    def decrypt_request(self, encrypted: bytes) -> Request | None:
        data = self._decrypt(encrypted, b"")
        return _decode_request(data) if data else None

    def decrypt_reply(self, encrypted: bytes, request_nonce: bytes) -> Reply | None:
        data = self._decrypt(encrypted, request_nonce)
        return _decode_reply(data) if data else None

    def _decrypt(self, encrypted: bytes, request_nonce: bytes) -> bytes | None:
        try:
            return self._cipher.decrypt(nonce_of(encrypted), encrypted[_NONCE_BYTES:], request_nonce)
        except (InvalidTag, ValueError):
            return None
