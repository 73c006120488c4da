"""A ``DataLoader2`` can be pickled and copied at any time, as a trainer that holds one is."""

import copy
import pickle

import pytest
from torchdata.dataloader2 import MultiProcessingReadingService

from torchdata_ext import DataLoader2, MemoryAwareReadingService, from_dataset

COPIES = {"pickle": lambda value: pickle.loads(pickle.dumps(value)), "deepcopy": copy.deepcopy}
SERVICES = {
    "ours": lambda: MemoryAwareReadingService(2, "fork"),
    "stock": lambda: MultiProcessingReadingService(1, "fork"),
    "none": lambda: None,
}


def made(service="ours"):
    loader = DataLoader2(from_dataset(range(12)).shuffle().sharding_filter(), None, SERVICES[service]())
    loader.seed(3)
    return loader


@pytest.mark.parametrize("way", COPIES)
@pytest.mark.parametrize("service", SERVICES)
def test_a_copy_from_mid_epoch_starts_an_epoch_and_leaves_the_loader_alone(service, way):
    with made(service) as loader:
        first = next(batches := iter(loader))
        twin, twin_batches = COPIES[way]((loader, batches))
        with twin:
            with pytest.raises(RuntimeError, match="invalidated"):
                next(twin_batches)
            assert len(twin) == 12 and sorted(twin) == [*range(12)]
        assert sorted([first, *batches]) == [*range(12)]


@pytest.mark.parametrize("way", COPIES)
def test_a_copy_keeps_a_loaded_state_until_it_is_used(way):
    with made() as saved, made() as loader:
        next(batches := iter(saved))
        loader.load_state_dict(saved.state_dict())
        rest = list(batches)
        with COPIES[way](loader) as twin:
            assert twin.state_dict() == loader.state_dict() and list(twin) == list(loader) == rest
        with COPIES[way](loader) as twin:
            assert list(twin) == list(saved)
