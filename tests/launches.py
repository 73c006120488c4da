"""Runs the scenarios of a program on several ranks, on gloo over loopback."""

import multiprocessing
import os
import socket
import subprocess
import sys

import pytest
import rank_programs as programs
from support import start_script

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


class Launch:
    def __init__(self, folder, name, ranks, errors):
        assert all((folder / f"{name}-{rank}.pickle").exists() for rank in range(ranks)), errors
        self.results, self.failure = [programs.read(name, rank, folder) for rank in range(ranks)], errors

    def __getitem__(self, key):
        """Each rank's result of a scenario."""
        found = [results.get(key, programs.Failed(self.failure)) for results in self.results]
        for result in found:
            if isinstance(result, programs.Failed):
                pytest.fail(f"{key} failed or was not reached: {result}", pytrace=False)
        return found


class Torchrun(Launch):
    def __init__(self, folder, name, ranks):
        launcher = ["-m", "torch.distributed.run", f"--nproc_per_node={ranks}", "--monitor_interval=1"]
        launcher += ["--master_addr=127.0.0.1", f"--master_port={free_port()}"]
        launcher += [f"--log_dir={name}", "--redirects=2"]
        script = f"import rank_programs; rank_programs.main({name!r}, rank_programs.{name})"
        with start_script(folder, script, launcher=launcher, env=LOOPBACK) as process:
            try:
                self.log = process.communicate(timeout=400)[1]
            except subprocess.TimeoutExpired:
                process.terminate()  # torchrun ends its ranks, and the scenarios so far can be judged
                self.log = process.communicate()[1]
        self.code = process.returncode
        self.errors = [path.read_text() for path in sorted(folder.glob(f"{name}/**/stderr.log"))]
        super().__init__(folder, name, ranks, (self.errors, self.log))


class Forked(Launch):
    """The ranks are forks of this process, which saves importing torch in each."""

    def __init__(self, folder, scenarios, ranks):
        name = scenarios.__name__
        world = {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks, "MASTER_PORT": free_port()}

        def run(rank):
            os.chdir(folder)
            for key, value in {**world, "RANK": rank, "LOCAL_RANK": rank}.items():
                os.environ[key] = str(value)
            os.environ.update(LOOPBACK, MASTER_ADDR="127.0.0.1")
            programs.main(name, scenarios)

        processes = [multiprocessing.get_context("fork").Process(target=run, args=(n,)) for n in range(ranks)]
        for process in processes:
            process.start()
        try:
            for process in processes:
                process.join()
        finally:
            for process in processes:
                process.kill()
        self.codes = [process.exitcode for process in processes]
        super().__init__(folder, name, ranks, f"The ranks ended with {self.codes}. See their standard error.")
