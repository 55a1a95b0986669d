"""Encrypting pieces under a value's own data key, which its head holds encrypted by the user's cipher.

A cipher may decrypt with several keys and not tell which one worked. A piece that it encrypted earlier could
then need a retired key, so only the head, which each write makes anew, may depend on that cipher.
"""

from hashlib import shake_256

_STOCK_CIPHER = (
    "langgraph.checkpoint.serde.encrypted",
    "EncryptedSerializer.from_pycryptodome_aes.<locals>.PycryptodomeAesCipher",
)


def has_one_key(cipher: object) -> bool:
    """Whether whatever this cipher decrypts is known to be under the key with which it encrypts."""
    return (type(cipher).__module__, type(cipher).__qualname__) == _STOCK_CIPHER and not vars(cipher)


class DataKey:
    """AES-SIV, which needs no nonce: a piece's name already tells which pieces are equal."""

    def __init__(self, key: bytes) -> None:
        from cryptography.hazmat.primitives.ciphers.aead import AESSIV  # few savers need it

        # Not by HMAC, which names the leaves under this key: a leaf's id must never equal a derived key.
        self._cipher = AESSIV(shake_256(b"compat data key 1" + key).digest(64))

    def encrypt(self, plain: bytes) -> bytes:
        return self._cipher.encrypt(plain, None)

    def decrypt(self, data: bytes) -> bytes | None:
        """None if the data was changed, or is under another key."""
        from cryptography.exceptions import InvalidTag

        try:
            return self._cipher.decrypt(data, None)
        except (InvalidTag, ValueError):
            return None
