"""The serializers with which `copy` changes a database's key. An argument would show in the list of processes."""

import os
from typing import Any

import typer

from langgraph_compat.cli.options import key_from_environment
from langgraph_compat.errors import InvalidInputError
from langgraph_compat.thread.thread import KEY_VARIABLE
from langgraph_compat.transfer.serializers import Serializers, serde_of

NEW_KEY_VARIABLE = "LANGGRAPH_COMPAT_NEW_AES_KEY"


def _encrypting() -> Any:
    from langgraph.checkpoint.serde.encrypted import EncryptedSerializer

    key = os.fsencode(os.environ.get(NEW_KEY_VARIABLE, ""))
    if len(key) not in (16, 24, 32):
        raise InvalidInputError(
            f"--rekey needs the new key in {NEW_KEY_VARIABLE}. Give its 16, 24 or 32 bytes as text."
        )
    try:
        return EncryptedSerializer.from_pycryptodome_aes(key=key)
    except ImportError:
        raise InvalidInputError("LangGraph's cipher is not installed. Run `pip install pycryptodome`.") from None


def serializers_for(*, rekey: bool, decrypt: bool) -> Serializers | None:
    """None if stored bytes are to travel as they are."""
    if rekey and decrypt:
        raise typer.BadParameter("give one of --rekey and --decrypt.")
    if not (rekey or decrypt):
        return None
    if (old := key_from_environment()) is None and decrypt:
        raise InvalidInputError(f"--decrypt needs the key. Set {KEY_VARIABLE}.")
    return Serializers(serde_of(old), _encrypting() if rekey else None, decrypt=decrypt)
