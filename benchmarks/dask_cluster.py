"""A Dask cluster that stays on loopback. Its guard cannot be taken off, so start it in a fresh process."""

import importlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

_GUARD = Path(__file__).with_name("loopback")


def _import_the_loader() -> None:
    importlib.import_module("torchdata_ext")


@contextmanager
def on_loopback(workers: int) -> Iterator[Any]:
    """Give a client, once this many workers have imported the package."""
    importlib.import_module("benchmarks.loopback.sitecustomize")
    paths = [str(_GUARD), *filter(None, [os.environ.get("PYTHONPATH")])]
    os.environ["PYTHONPATH"] = os.pathsep.join(paths)  # for the workers
    from distributed import Client, LocalCluster

    # With processes=False or a wildcard host, Dask points a socket at a public address.
    cluster = LocalCluster(
        host="127.0.0.1",
        protocol="tcp://",
        processes=True,
        threads_per_worker=1,
        dashboard_address="127.0.0.1:0",
    )
    with cluster, Client(cluster) as client:
        cluster.scale(workers)
        client.wait_for_workers(workers)
        client.run(_import_the_loader, on_error="ignore")  # a worker that is too many may be leaving
        yield client
