"""The names and signatures of Horovod 0.28.1, and its behaviour around init()."""

import importlib
import inspect
import os
import pickle

import pytest
import torch

import horovod.torch as hvd
import roundel
from horovod.common import exceptions, util
from tests.support.ranks import Raised

PS, SCALE = "process_set=ALL", "prescale_factor=1.0 postscale_factor=1.0"
COMP = "compression=Compression.none"
SIGNATURES = {
    "init": "comm=None process_sets=None",
    "start_timeline": "file_path mark_cycles=False",
    "allreduce": f"tensor average=None name=None {COMP} op=None {SCALE} {PS}",
    "allreduce_ allreduce_async allreduce_async_": (
        f"tensor average=None name=None op=None {SCALE} {PS}"
    ),
    "grouped_allreduce": f"tensors average=None name=None {COMP} op=None {SCALE} {PS}",
    "grouped_allreduce_ grouped_allreduce_async grouped_allreduce_async_": (
        f"tensors average=None name=None op=None {SCALE} {PS}"
    ),
    "sparse_allreduce_async": f"tensor name op {PS}",
    "allgather allgather_async": f"tensor name=None {PS}",
    "grouped_allgather grouped_allgather_async": f"tensors name=None {PS}",
    "broadcast broadcast_ broadcast_async broadcast_async_": f"tensor root_rank name=None {PS}",
    "alltoall alltoall_async": f"tensor splits=None name=None {PS}",
    "reducescatter": f"tensor name=None {COMP} op=0 {PS} {SCALE}",
    "reducescatter_async": f"tensor name=None op=0 {PS} {SCALE}",
    "grouped_reducescatter": f"tensors name=None {COMP} op=0 {PS} {SCALE}",
    "grouped_reducescatter_async": f"tensors name=None op=0 {PS} {SCALE}",
    "poll synchronize": "handle",
    "join": "device=-1",
    "barrier": PS,
    "broadcast_object": f"obj root_rank=0 name=None {PS}",
    "allgather_object": "obj name=None",
    "broadcast_parameters": "params root_rank",
    "broadcast_optimizer_state": "optimizer root_rank model=None",
    "DistributedOptimizer": (
        f"optimizer named_parameters=None {COMP} backward_passes_per_step=1 op=0 "
        f"gradient_predivide_factor=1.0 num_groups=0 groups=None sparse_as_dense=False {PS}"
    ),
    "SyncBatchNorm": "num_features eps=1e-05 momentum=0.1 affine=True track_running_stats=True",
    "ProcessSet": "ranks_or_comm",
    "add_process_set remove_process_set": "process_set",
    "shutdown is_initialized stop_timeline": "",
}
TOPOLOGY = (hvd.rank, hvd.size, hvd.local_rank, hvd.local_size, hvd.cross_rank, hvd.cross_size)


def _spelled(parameter):
    assert parameter.kind is parameter.POSITIONAL_OR_KEYWORD
    if parameter.default is parameter.empty:
        return parameter.name
    default = "ALL" if parameter.default is hvd.global_process_set else parameter.default
    return f"{parameter.name}={default}"


@pytest.mark.parametrize("names", SIGNATURES)
def test_signatures(names):
    for name in names.split():
        parameters = list(inspect.signature(getattr(hvd, name)).parameters.values())
        expected = SIGNATURES[names].split()
        assert list(map(_spelled, parameters[: len(expected)])) == expected
        assert all(added.default is not added.empty for added in parameters[len(expected) :])
        assert name in hvd.__all__


@pytest.mark.parametrize(
    ("module", "names"),
    [
        ("torch.mpi_ops", "Sum Average Adasum synchronize allreduce_async_ rank is_homogeneous"),
        ("torch.compression", "Compression Compressor NoneCompressor FP16Compressor"),
        ("torch.functions", "broadcast_parameters broadcast_object allgather_object"),
        ("torch.optimizer", "DistributedOptimizer _DistributedOptimizer"),
        ("torch.sync_batch_norm", "SyncBatchNorm"),
        ("common.process_sets", "ProcessSet global_process_set add_process_set"),
    ],
)
def test_inner_modules_that_outside_code_imports(module, names):
    found = importlib.import_module(f"horovod.{module}")
    assert [name for name in names.split() if not hasattr(found, name)] == []


def test_ops_are_plain_integers():
    ops = [hvd.Average, hvd.Sum, hvd.Adasum, hvd.Min, hvd.Max, hvd.Product]
    assert ops == list(range(6)) and set(map(type, ops)) == {int}


def test_exceptions():
    assert issubclass(roundel.PeerLostError, hvd.HorovodInternalError)
    assert issubclass(exceptions.HorovodInternalError, RuntimeError)
    assert issubclass(exceptions.HorovodVersionMismatchError, ImportError)
    interrupt = pickle.loads(pickle.dumps(exceptions.HostsUpdatedInterrupt(skip_sync=True)))
    assert interrupt.skip_sync and isinstance(interrupt, RuntimeError)
    assert not isinstance(interrupt, hvd.HorovodInternalError)


def test_build_queries(alone):
    assert hvd.gloo_built() and hvd.gloo_enabled() and hvd.mpi_built()
    assert not (hvd.mpi_enabled() or hvd.ddl_built() or hvd.ccl_built() or hvd.rocm_built())
    assert hvd.cuda_built() == torch.backends.cuda.is_built()
    assert type(hvd.nccl_built()) is int
    assert bool(hvd.nccl_built()) == torch.distributed.is_nccl_available()
    with pytest.raises(ValueError, match="MPI is not enabled"):
        hvd.mpi_threads_supported()


def test_before_init_after_shutdown_and_again(ranks):
    def work():
        seen = []
        for process_sets in (None, "dynamic"):
            assert not hvd.is_initialized()
            for query in (*TOPOLOGY, hvd.mpi_ops.is_homogeneous, hvd.global_process_set.size):
                with pytest.raises(ValueError, match=r"call init\(\) first"):
                    query()
            for call in (hvd.join, hvd.barrier, lambda: hvd.allreduce(torch.ones(1))):
                with pytest.raises(hvd.HorovodInternalError, match=r"call init\(\) first"):
                    call()
            hvd.init(process_sets=process_sets)
            hvd.init()
            assert not hvd.mpi_ops.is_homogeneous()
            assert hvd.allreduce(torch.tensor(hvd.rank())) == 1
            seen.append([query() for query in TOPOLOGY])
            hvd.shutdown()
        return seen

    expected = [[0, 3, 0, 2, 0, 2], [1, 3, 1, 2, 0, 1], [2, 3, 0, 1, 1, 2]]
    assert ranks("aab", init=False).run(work) == [[place] * 2 for place in expected]


def test_a_list_of_ranks_makes_a_job_of_those(ranks):
    def work(rank):
        hvd.init([0, 2] if rank != 1 else [1])
        return hvd.rank(), hvd.allgather_object(rank)

    results = ranks(3, init=False).run(work, pass_rank=True)
    assert results == [(0, [0, 2]), (0, [1]), (1, [0, 2])]


def test_a_misspelled_process_sets_is_refused():
    with pytest.raises(ValueError, match="'dinamic'"):
        hvd.init(process_sets="dinamic")
    assert not hvd.is_initialized()


def test_a_peer_that_leaves_is_a_horovod_error(fresh_ranks):
    def work():
        return hvd.shutdown() if hvd.rank() else hvd.allreduce(torch.ones(1))

    waiting, _ = fresh_ranks(2).attempt(work)
    assert isinstance(waiting, Raised) and isinstance(waiting.error, hvd.HorovodInternalError)
    assert "rank 1" in str(waiting.error)


def test_env_restores_the_environment(monkeypatch):
    monkeypatch.setenv("CHANGED", "old")
    monkeypatch.setenv("KEPT", "old")
    names = ("CHANGED", "KEPT", "ADDED")
    with pytest.raises(KeyError), util.env(CHANGED="new", KEPT=None, ADDED="new"):
        assert list(map(os.environ.get, names)) == ["new", "old", "new"]
        raise KeyError
    assert list(map(os.environ.get, names)) == ["old", "old", None]
