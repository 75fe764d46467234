"""A real Dask cluster of two worker processes, on this machine."""

import os
import signal
import threading
from pathlib import Path

import dask
import numpy as np
import pytest
from distributed import Client, LocalCluster

from lookup_cli.jobs import cluster as cluster_job


@pytest.fixture(scope="module")
def cluster():
    """By default, Dask may try for 30 seconds to fetch a result from a worker that was killed."""
    with (
        dask.config.set({"distributed.comm.timeouts.connect": "5s"}),
        LocalCluster(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
        ) as running,
    ):
        yield running


@pytest.mark.parametrize("kills_a_worker", [False, True])
def test_a_cluster_gives_the_same_bytes(lookup, model_path, cluster, monkeypatch, kills_a_worker):
    words = np.random.default_rng(0).zipf(1.3, 700_000) % 900
    Path("a.txt").write_text(" ".join(f"w{word}" for word in words))
    flags = ("create", "-m", model_path, "-f", "a.txt", "--memory", "8M", "-lcs")
    with Client(cluster) as client:
        victim = min(client.run(os.getpid).values())
    count, killed = cluster_job.count_on_cluster, []

    def count_and_kill(*args):
        for number, result in enumerate(count(*args)):
            if number == 2 and kills_a_worker:
                killed.append(os.kill(victim, signal.SIGKILL))
            yield result

    monkeypatch.setattr(cluster_job, "count_on_cluster", count_and_kill)
    outcome = lookup(*flags, "cluster.lkc", "--scheduler", cluster.scheduler_address)
    assert outcome.status == 0, outcome.err
    assert len(killed) == kills_a_worker
    assert lookup(*flags, "here.lkc").status == 0
    assert Path("cluster.lkc").read_bytes() == Path("here.lkc").read_bytes()


def test_a_bad_address_gets_one_line(lookup):
    np.save("a.npy", np.arange(9))
    threads = set(threading.enumerate())
    outcome = lookup("create", "-f", "a.npy", "-lcs", "o", "--scheduler", "nonsense://127.0.0.1")
    outcome.assert_refused("--scheduler", "cannot connect")
    assert "IO loop" not in {thread.name for thread in set(threading.enumerate()) - threads}


def test_a_lost_scheduler_gets_one_line(lookup, monkeypatch):
    np.save("a.npy", np.arange(2_000_000) % 999)
    count = cluster_job.count_on_cluster
    with LocalCluster(
        n_workers=1,
        processes=False,
        protocol="tcp",
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
    ) as doomed:

        def count_and_close(*args):
            for result in count(*args):
                doomed.close()
                yield result

        monkeypatch.setattr(cluster_job, "count_on_cluster", count_and_close)
        monkeypatch.setattr(cluster_job, "_CONNECT_SECONDS", 1)
        flags = ("-lcs", "o", "--memory", "8M", "--scheduler", doomed.scheduler_address)
        outcome = lookup("create", "-f", "a.npy", *flags)
    outcome.assert_refused("--scheduler", "the cluster failed")
    assert os.listdir() == ["a.npy"]
