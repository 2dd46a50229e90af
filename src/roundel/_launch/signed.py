"""Pickles in the store. Anyone who can reach the store can write to it, so each is signed."""

import base64
import hmac
import itertools
import pickle
from typing import Any

import cloudpickle

from roundel._errors import RoundelError
from roundel._rendezvous.stores import Store

SECRET_VARIABLE = "ROUNDEL_SECRET"

_PART = 4 * 2**20  # The store refuses values above 16 MB.


def dumps(value: Any) -> bytes:
    data: bytes = cloudpickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    return data


def put(store: Store, key: str, data: bytes, secret: str) -> None:
    starts = range(0, len(data), _PART)
    for index, start in enumerate(starts):
        store.set(f"{key}/{index}", base64.b64encode(data[start : start + _PART]).decode())
    store.set(key, f"{len(starts)} {_signature(key, data, secret)}")


def get(store: Store, key: str, secret: str) -> Any:
    """Unpickle what `put` left under `key`, if it was signed for that key with `secret`."""
    count, _, signature = (store.get(key) or "").partition(" ")
    try:
        texts = (store.get(f"{key}/{index}") or "" for index in range(int(count)))
        data = b"".join(map(base64.b64decode, itertools.takewhile(bool, texts)))
    except ValueError:
        data = b""
    if hmac.compare_digest(signature.encode(), _signature(key, data, secret).encode()):
        return pickle.loads(data)
    raise RoundelError(
        f"The store's value for {key} is not signed with this job's secret, so it was not loaded. "
        "Something outside the job has written to its rendezvous port."
    )


def _signature(key: str, data: bytes, secret: str) -> str:
    code = hmac.new(secret.encode(), key.encode() + b"\0", "sha256")
    code.update(data)
    return code.hexdigest()
