"""What this package assumes of other libraries' private names, inner workings and stack frames.

A failure here means that a library has changed. Search the package for the name to find what relies on it.
"""

import copy
import ctypes
import inspect
import multiprocessing
import operator
import pickle
import pkgutil
import random
import struct
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import StockLoader, numbers, same
from torch.utils import data
from torchdata import dataloader2

from torchdata_ext._compat import accelerate_compat, pipes_compat

LOADER, UTILS, STOCK = "torch.utils.data.dataloader", "torch.utils.data._utils", "torchdata.dataloader2"
MODULE_NAMES = {
    LOADER: "_BaseDataLoaderIter _SingleProcessDataLoaderIter _MultiProcessingDataLoaderIter",
    f"{UTILS}.collate": "default_collate_fn_map collate_tensor_fn collate_numpy_array_fn "
    "collate_numpy_scalar_fn",
    f"{UTILS}.worker": "_worker_info _worker_loop",
    f"{UTILS}.pin_memory": "pin_memory",
    "torch._C": "_autograd._profiler_enabled",
    "torch.cuda": "_lazy_call _is_compiled _is_in_bad_fork default_generators",
    f"{STOCK}.dataloader2": "SERIALIZED_DATAPIPE_KEY_NAME READING_SERVICE_STATE_KEY_NAME "
    "deserialize_datapipe",
    "multiprocessing.forkserver": "_forkserver._preload_modules",
    "multiprocessing.process": "_children.discard",
    "multiprocessing.reduction": "ForkingPickler._extra_reducers",
    "multiprocessing.util": "_finalizer_registry.clear _run_after_forkers _exit_function",
    "concurrent.futures.thread": "_python_exit",
}
# Names that are looked up with a default. From this torch on, their absence would cost speed or memory.
OPTIONAL_NAMES = {
    "_C._storage_Use_Count": "2.1",
    "accelerator.current_device_index": "2.7",
    "accelerator.set_device_index": "2.7",
    "_C._accelerator_emptyHostCache": "2.13",
    "xpu._lazy_call": "2.4",
    **({"_C._host_emptyCache": "2.7"} if torch.version.cuda else {}),
}
PARAMETERS = {
    f"{LOADER}:_sharding_worker_init_fn": "worker_init_fn world_size rank_id worker_id",
    f"{LOADER}:_DatasetKind.create_fetcher": "kind dataset auto_collation collate_fn drop_last",
    f"{LOADER}:_BaseDataLoaderIter._reset": "self loader first_iter",
    f"{UTILS}.worker:_generate_state": "base_seed worker_id",
    f"{UTILS}.collate:collate": "batch collate_fn_map",
    f"{STOCK}.dataloader2:DataLoader2Iterator": "dataloader iterator_id",
    f"{STOCK}.utils:WorkerInfo": "num_workers worker_id",
}
# Most of these are assigned to, which would succeed also if the library no longer read them.
ATTRIBUTES = [
    (lambda: data.DataLoader([0]), "_index_sampler _auto_collation _IterableDataset_len_called _iterator"),
    (lambda: iter(data.DataLoader([0])), "_base_seed _shared_seed _sampler_iter _dataset_fetcher _next_data"),
    (lambda: iter(data.DataLoader([0])), "_collate_fn"),
    (lambda: torch.eye(2).to_sparse(), "_values _indices"),
    (lambda: torch.ones(1).untyped_storage(), "_cdata _get_shared_fd _share_filename_cpu_ _shared_incref"),
    (lambda: numbers(1).map(same), "fn input_col output_col _apply_fn"),
    (lambda: numbers(1).shuffle(), "datapipe _buffer _rng _seed _enabled buffer_size"),
    (lambda: data.datapipes.map.SequenceWrapper([0]).shuffle(), "_shuffled_indices"),
    (lambda: data.DataLoader(numbers(1)).dataset, "_datapipe"),
    (lambda: StockLoader(numbers(1)), "_adapted _datapipe_iter _reset_iter _terminated _is_paused _seed"),
    (lambda: StockLoader(numbers(1)), "_reset_seed _seed_generator _datapipe_before_reading_service_adapt"),
    (lambda: StockLoader(numbers(1)), "valid_iterator_id reading_service_state datapipe_adapter_fns"),
    (multiprocessing.Process, "_identity _popen"),
    (random.Random, "gauss_next"),
    (np.random.RandomState, "_bit_generator.lock _bit_generator.ctypes.state_address"),
]


def callers(*modules):
    """The frames on the stack whose module's name ends in one of these, innermost first."""
    frame, found = sys._getframe(1), []
    while frame is not None:
        if (module := frame.f_globals.get("__name__", "")).endswith(modules):
            found.append((module, frame.f_code.co_name, frame.f_locals.get("self")))
        frame = frame.f_back
    return found


@pytest.mark.parametrize("module", MODULE_NAMES)
def test_a_module_has_its_private_names(module):
    operator.attrgetter(*MODULE_NAMES[module].split())(pkgutil.resolve_name(module))


@pytest.mark.parametrize("name", OPTIONAL_NAMES)
def test_a_recent_torch_has_the_names_that_an_old_one_may_lack(name):
    if torch.__version__ < OPTIONAL_NAMES[name]:
        pytest.skip("this torch need not have it")
    assert callable(operator.attrgetter(name)(torch))


@pytest.mark.parametrize("name", PARAMETERS)
def test_a_private_function_keeps_its_parameters(name):
    assert list(inspect.signature(pkgutil.resolve_name(name)).parameters) == PARAMETERS[name].split()


@pytest.mark.parametrize(("make", "names"), ATTRIBUTES, ids=[names.split()[0] for _, names in ATTRIBUTES])
def test_an_object_has_its_private_attributes(make, names):
    operator.attrgetter(*names.split())(make())


def test_each_well_known_pipe_is_a_class_of_that_name():
    found = {
        f"{cls.__module__}.{cls.__qualname__}".partition(".datapipes.")[2]
        for name, module in list(sys.modules.items())
        if name.startswith(("torch.utils.data.datapipes.", "torchdata.datapipes."))
        for cls in vars(module).values()
        if isinstance(cls, type)
    }
    assert not pipes_compat._KINDS.keys() - found


def test_torchs_pipes_work_on_the_attributes_that_are_known():
    shuffle = numbers(20).shuffle(buffer_size=4).set_seed(1)
    expected = list(shuffle)
    shuffle.set_seed(1).reset()
    bare = SimpleNamespace(**{**vars(shuffle), "datapipe": iter(range(20))})
    assert list(inspect.unwrap(type(shuffle).__iter__)(bare)) == expected
    shuffle.reset = lambda: shuffle._rng.seed(1)  # iterating must call the instance's
    assert list(shuffle.set_seed(2)) == expected
    mapper = object.__new__(type(numbers(1).map(same)))
    vars(mapper).update(fn=abs, input_col=0, output_col=-1)
    assert mapper._apply_fn([-1]) == [-1, 1]
    assert (
        list(inspect.signature(numbers(1).sharding_filter().apply_sharding).parameters)[2] == "sharding_group"
    )


def test_torch_reads_the_tables_and_globals_that_are_changed(monkeypatch):
    monkeypatch.setitem(data._utils.collate.default_collate_fn_map, torch.Tensor, lambda *_, **__: "ours")
    assert data.default_collate([np.zeros(1)]) == "ours"
    monkeypatch.setattr(data._utils.worker, "_worker_info", "ours")
    assert data.get_worker_info() == "ours"
    assert data.get_worker_info.__globals__ is vars(data._utils.worker)
    assert data.get_worker_info.__closure__ is None  # or its code could not be replaced
    for cls, pipe in [(data.IterDataPipe, numbers(1)), (data.MapDataPipe, data.MapDataPipe())]:
        lazy = type("Lazy", (dict,), {"__contains__": lambda *_: True, "__missing__": lambda *_: same})
        monkeypatch.setattr(cls, "functions", lazy())
        assert pipe.unregistered() is pipe


def test_torchs_iterator_comes_from_get_iterator_and_reads_sampler_iter():
    loader = data.DataLoader(range(9))
    batches = iter(loader)
    batches._sampler_iter = iter([[7]])
    assert batches._next_data().tolist() == [7]
    assert batches._profile_name == "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"
    loader._get_iterator = lambda: batches
    assert iter(loader) is batches


class Watched(data.IterDataPipe):
    def __getstate__(self):
        self.seen = {frame[:2] for frame in callers("")}
        return {}


def test_graphs_are_pickled_under_the_functions_that_are_looked_for():
    pipe = Watched()
    data.graph.traverse_dps(pipe)
    assert ("torch.utils.data.graph", "_list_connected_datapipes") in pipe.seen
    StockLoader(pipe)
    assert (f"{STOCK}.graph._serialization", "clone") in pipe.seen


class Service(dataloader2.ReadingServiceInterface):
    def initialize(self, datapipe):
        self.seen = [callers(f"{STOCK}.dataloader2", f"{STOCK}.reading_service")]
        return datapipe

    def initialize_iteration(self, *_, **__):
        self.seen.append(callers("")[1:3])

    finalize_iteration = initialize_iteration


def test_a_service_is_called_straight_from_the_loader_and_from_a_stale_iterator():
    with StockLoader(numbers(3), reading_service=Service()) as loader:
        stale = iter(loader)
        iter(loader)
        with pytest.raises(RuntimeError, match="invalidated"):
            next(stale)
        _, start, end = loader.reading_service.seen
        assert start[0] == (f"{STOCK}.dataloader2", "__iter__", loader)
        assert end[0] == (f"{STOCK}.dataloader2", "__next__", stale)
        assert (loader._seed, stale.dataloader) == (None, loader)
        assert stale.iterator_id != loader.valid_iterator_id


def test_a_sequential_service_is_on_the_stack_with_its_services():
    with StockLoader(numbers(3), reading_service=dataloader2.SequentialReadingService(Service())) as loader:
        iter(loader)
        (service,) = loader.reading_service.reading_services
        assert service.seen[0][0] == (f"{STOCK}.reading_service", "initialize", loader.reading_service)
        assert [frame[1] for frame in service.seen[1]] == ["initialize_iteration", "__iter__"]
    assert dataloader2.reading_service.DistributedReadingService is dataloader2.DistributedReadingService


def test_torchdatas_seed_generator_and_state_have_no_other_fields():
    generator = dataloader2.random.SeedGenerator(1).spawn(0)
    assert vars(generator).keys() == {"_shared_rng", "_worker_rng"}
    for engine in vars(generator).values():
        assert vars(engine).keys() == {"_seed", "_ctr", "_generated_seeds", "_spawn_seed"}
    loader = StockLoader(numbers(1))
    loader.seed(5)
    state = loader.state_dict()
    if len(state) > 2:  # torchdata 0.6.1 saves no seed
        seed, seed_is_new, pickled, *_ = state["randomness_state"]
        assert (seed, seed_is_new, type(pickle.loads(pickled))) == (5, True, type(generator))


def test_the_global_generators_are_laid_out_as_the_quick_seeding_expects():
    assert random.random.__self__ is random._inst
    assert np.random.rand.__self__ is np.random.mtrand._rand
    python, numpy = random.Random(1), np.random.RandomState(1)
    *words, position = python.getstate()[1]
    assert ctypes.string_at(id(python) + object.__basicsize__, 2500) == struct.pack("625I", position, *words)
    numpy.standard_normal()
    _, words, position, has_gauss, gauss = numpy.get_state()
    address = numpy._bit_generator.ctypes.state_address
    assert ctypes.string_at(address, 2500) == struct.pack("625I", *words, position)
    memory = ctypes.string_at(id(numpy), type(numpy).__basicsize__)
    assert struct.unpack_from("i", memory, memory.index(struct.pack("d", gauss)) - 8) == (has_gauss,) == (1,)


def test_randint_draws_bits_until_they_are_in_range():
    generator = random.Random(1)
    twin = copy.copy(generator)
    expected = [bits for _ in range(50) if (bits := twin.getrandbits(3)) < 4]
    assert [generator.randint(0, 3) for _ in expected] == expected


@pytest.mark.filterwarnings("ignore:::lightning")
def test_lightnings_fit_loop_calls_a_loader_from_the_methods_that_are_looked_for(tmp_path):
    lightning = pytest.importorskip("lightning.pytorch")
    started, saved = [], []

    class Loader:  # it has no length, so Lightning reads ahead
        def __iter__(self):
            _, method, loop = callers("loops.fit_loop")[0]
            if loop.trainer.train_dataloader is None:  # it only checks that this can be iterated
                return iter(())
            assert loop.trainer.train_dataloader is self
            step = loop.epoch_loop.batch_progress.total.ready
            started.append((method, step, loop.is_resuming, list(loop._combined_loader_states_to_load)))
            return iter([0.0, 1.0])

        def state_dict(self):
            _, method, loop = callers("loops.fit_loop")[0]
            saved.append((method, loop.trainer.is_last_batch, len(loop._data_fetcher.batches)))
            return {"saved": len(saved)}

        def load_state_dict(self, state):
            started.append(state)

    class Model(lightning.LightningModule):
        def configure_optimizers(self):
            return torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.1)

        def training_step(self, batch):
            return None

    def fit(epochs, checkpoint=None, **saving):
        keep = lightning.callbacks.ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, **saving)
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=epochs, callbacks=[keep], **quiet)
        trainer.fit(Model(), Loader(), ckpt_path=checkpoint)

    fit(2)
    assert started == [("setup_data", 0, False, []), ("advance", 2, False, [])]
    started.clear(), saved.clear()
    fit(2, tmp_path / "step=2.ckpt", every_n_train_steps=1)
    assert started[0] == ("setup_data", 2, True, [{"saved": 1}])  # the state is withheld
    assert saved == [("on_save_checkpoint", False, 1), ("on_save_checkpoint", True, 0)]


def test_accelerate_builds_its_loaders_in_the_functions_that_are_looked_for(monkeypatch):
    module, seen = pytest.importorskip(accelerate_compat.MODULE), []
    adapter = getattr(module, accelerate_compat.ADAPTER)
    original = inspect.unwrap(adapter.__init__)
    assert list(inspect.signature(original).parameters)[:3] == ["self", "dataset", "use_stateful_dataloader"]

    def init(*args, **kwargs):
        seen.append(accelerate_compat.replaced_loader())
        original(*args, **kwargs)

    monkeypatch.setattr(adapter, "__init__", init)
    loader = data.DataLoader(range(4))
    prepared = module.prepare_data_loader(loader, num_processes=1, process_index=0)
    module.skip_first_batches(prepared, 1)
    assert seen == [(loader, False), (prepared.base_dataloader, True)]
    assert type(prepared).__name__ in accelerate_compat.ITERATING
    assert accelerate_compat.loaded_module() is module
    operator.attrgetter("_update_state_dict", "iteration", "skip_batches", "end_of_dataloader")(prepared)
