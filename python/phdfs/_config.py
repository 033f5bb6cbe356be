"""Finding the cluster."""

import os

from . import _native
from ._checks import bounded

ConfigPath = str | os.PathLike[str] | None

STAGED = "file://"


def config_path(config: ConfigPath) -> str:
    """Absolute, so that a worker with another directory or environment finds the same file."""
    path = config or os.environ.get("PHDFS_CONFIG")
    if not path:
        raise ValueError("no config was named; pass `config` or set PHDFS_CONFIG to a client.toml")
    return os.path.abspath(os.path.expanduser(bounded(os.fspath(path))))


def store_path(path: str) -> str:
    """Lets a path be written as the URL that fsspec takes. A staged copy's becomes absolute."""
    if path.startswith(STAGED) and path != STAGED:
        return STAGED + os.path.abspath(os.path.expanduser(path.removeprefix(STAGED)))
    return "/" + path.removeprefix("phdfs://").lstrip("/") if path.startswith("phdfs://") else path


def stats(config: ConfigPath = None) -> dict[str, int]:
    """What this process's client has fetched, found in the node cache and asked for so far."""
    return _native.Store(config_path(config)).stats()
