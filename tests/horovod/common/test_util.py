import importlib

import pytest
import torch

import horovod.torch as hvd
from horovod.common import util


def test_build_queries_need_no_job_and_agree_with_the_adapters():
    assert util.mpi_built(verbose=True) is hvd.mpi_built()
    assert util.gloo_built() is hvd.gloo_built() is True
    assert util.nccl_built() is bool(hvd.nccl_built())
    assert util.gpu_available("torch") is torch.cuda.is_available()
    assert util.gpu_available("caffe") is False


def test_versions_compare_as_numbers():
    earlier = ["1.15.5", "2.5.99", "2.6.0rc1", "2.6.0-dev20210601", "2.6.0a0+git12", "2"]
    later = ["2.6.0", "2.6", "2.6.0+cpu", "2.6.0.post1", "2.6.1rc0", "2.10.0", "10.0.0"]
    found = [v for v in earlier + later if util.is_version_greater_equal_than(v, "2.6.0")]
    assert found == later
    for version, target in [("2.6.0", "2.6"), (2.6, "2.6.0"), ("new", "2.6.0"), ("2.6.0", None)]:
        with pytest.raises(ValueError, match="must be"):
            util.is_version_greater_equal_than(version, target)


@pytest.mark.parametrize(
    "module",
    ["horovod.spark", "horovod.spark.keras", "horovod.runner.common.service.compute_service"],
)
def test_what_stays_out_says_so(module):
    with pytest.raises(ImportError, match="not part of Roundel"):
        importlib.import_module(module)
