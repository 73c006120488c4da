"""Most of a test's time goes into forking a process that has imported torch. This makes that cheaper."""

import gc
import multiprocessing


def preload():
    """Otherwise each worker under "forkserver" imports these anew."""
    multiprocessing.set_forkserver_preload(
        ["torchdata_ext.dataloader2", "torchdata.datapipes.iter", "pytest"]
    )


def make_cheap():
    """Spare each child a walk through our objects."""
    gc.collect()
    gc.freeze()
