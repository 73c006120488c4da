"""A long run of epochs with kills, breaks, resumes and new loaders: `python -m benchmarks.soak --help`.

Every batch is compared with the batch of an undisturbed loader. A watchdog ends a run that hangs. Memory,
descriptors, threads and processes are read with a loader alive, near the start and at the end, and again
after the last shutdown. The seed decides what is done; the moment that a kill hits is up to the machine.
"""
