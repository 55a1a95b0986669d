"""Encrypting pieces under a value's own data key, which its head holds encrypted by the user's cipher.

A cipher may decrypt with several keys and not tell which one worked. A piece that it encrypted earlier could
then need a retired key, so only the head, which each write makes anew, may depend on that cipher.
The construction is SIV: an HMAC of the plaintext is both the check and the nonce of a SHAKE-256 key stream.
"""

import hmac
from hashlib import shake_256

_NONCE_SIZE = 16
_STOCK_CIPHER = (
    "langgraph.checkpoint.serde.encrypted",
    "EncryptedSerializer.from_pycryptodome_aes.<locals>.PycryptodomeAesCipher",
)


def has_one_key(cipher: object) -> bool:
    """Whether whatever this cipher decrypts is known to be under the key with which it encrypts."""
    return (type(cipher).__module__, type(cipher).__qualname__) == _STOCK_CIPHER and not vars(cipher)


class DataKey:
    def __init__(self, key: bytes) -> None:
        # Not by HMAC, which names the leaves under this key: a leaf's id must never equal a derived key.
        derived = shake_256(b"compat data key 1" + key).digest(64)
        self._nonce_key, self._stream_key = derived[:32], derived[32:]

    def _nonce(self, plain: bytes) -> bytes:
        return hmac.digest(self._nonce_key, plain, "sha256")[:_NONCE_SIZE]

    def _masked(self, nonce: bytes, data: bytes) -> bytes:
        stream = shake_256(self._stream_key + nonce).digest(len(data))
        return (int.from_bytes(data) ^ int.from_bytes(stream)).to_bytes(len(data))

    def encrypt(self, plain: bytes) -> bytes:
        nonce = self._nonce(plain)
        return nonce + self._masked(nonce, plain)

    def decrypt(self, data: bytes) -> bytes | None:
        """None if the data was changed, or is under another key."""
        nonce = data[:_NONCE_SIZE]
        plain = self._masked(nonce, data[_NONCE_SIZE:])
        return plain if hmac.compare_digest(nonce, self._nonce(plain)) else None
