"""What a rank runs when the job is a Python function: fetch it, call it, and leave the result."""

import json
import os
import pickle
import sys

from roundel._launch import signed
from roundel._rendezvous import launchers, stores
from roundel._settings import Settings

STORE_VARIABLE = "ROUNDEL_TASK_STORE"
TASK_KEY = "roundel/task"


def result_key(worker: int) -> str:
    return f"roundel/result/{worker}"


def main() -> None:
    settings, secret = Settings.from_environment(), os.environ[signed.SECRET_VARIABLE]
    address, port = json.loads(os.environ[STORE_VARIABLE])
    store = stores.connect(address, port, settings.start_timeout, "the launcher")
    worker = launchers.detect(settings)[0].rank  # In an elastic job, ranks change; this does not.
    path, call = signed.get(store, TASK_KEY, secret)
    sys.path += [folder for folder in path if folder not in sys.path]
    function, args, kwargs = pickle.loads(call)
    result = function(*args, **kwargs)
    signed.put(store, result_key(worker), signed.dumps(result), secret)
