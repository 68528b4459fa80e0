import multiprocessing
import sys

import pytest

from ranks import scenarios

SECONDS = 300


@pytest.fixture
def run_ranks(tmp_path, monkeypatch):
    """Runs a scenario in several processes, which meet on loopback, and gives their exit codes."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["aicomp.frontend.backend", "aicomp.distributed", "aicomp.passes.cpu.pipeline"])

    def run(scenario, count=2):
        ranks = [context.Process(target=scenarios.run, args=(scenario, n, count, tmp_path)) for n in range(count)]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join(SECONDS)
        codes = [rank.exitcode for rank in ranks]
        for rank in ranks:
            rank.kill()
        return codes

    return run
