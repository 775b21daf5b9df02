"""Encryption of the messages between one `Executor` and the relays of its workers.

A node that runs a worker learns the login of the user's task account, which outlives the `Executor`.
Each `Executor` has a new key, so that node cannot read a later one's tasks, or send it something to unpickle.
"""

import os

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from sublet.contracts.relay import Relayed

_NONCE_BYTES = 12

_decode_request = msgspec.msgpack.Decoder(Relayed).decode


def new_key() -> bytes:
    return AESGCM.generate_key(256)


def nonce_of(encrypted: bytes) -> bytes:
    """The nonce, which identifies a request. A reply decrypts only with the nonce of its request."""
    return encrypted[:_NONCE_BYTES]


class Cipher:
    def __init__(self, key: bytes) -> None:
        self._cipher = AESGCM(key)

    def encrypt_request(self, request: Relayed) -> bytes:
        return self._encrypt(msgspec.msgpack.encode(request), b"")

    def encrypt_reply(self, reply: bytes, request_nonce: bytes) -> bytes:
        return self._encrypt(reply, request_nonce)

    def decrypt_request(self, encrypted: bytes) -> Relayed | None:
        data = self._decrypt(encrypted, b"")
        return _decode_request(data) if data else None

    def decrypt_reply(self, encrypted: bytes, request_nonce: bytes) -> bytes | None:
        return self._decrypt(encrypted, request_nonce)

    def _encrypt(self, data: bytes, request_nonce: bytes) -> bytes:
        nonce = os.urandom(_NONCE_BYTES)
        return nonce + self._cipher.encrypt(nonce, data, request_nonce)

    def _decrypt(self, encrypted: bytes, request_nonce: bytes) -> bytes | None:
        try:
            return self._cipher.decrypt(nonce_of(encrypted), encrypted[_NONCE_BYTES:], request_nonce)
        except (InvalidTag, ValueError):
            return None
