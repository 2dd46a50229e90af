"""`RayExecutor` on a local cluster. An actor takes seconds to start, so each test does a lot."""

import os

import pytest

from tests.horovod.ray.cluster import ray_driver
from tests.support import hosts


@pytest.fixture(scope="module")
def driver():
    hosts.require(hosts.unavailable())
    # Ray only counts GPUs, so these need not exist.
    with ray_driver({"num_cpus": 2, "num_gpus": 2}) as call:
        yield call


def test_an_executors_life(driver):
    def work():
        import ray
        import torch

        import horovod.torch as hvd
        from horovod.ray import RayExecutor, ray_logger

        class Counter:
            def __init__(self, start, *, step):
                hvd.init()
                self.value = start + step * hvd.rank()

        def total(scale, *, power=1):
            hvd.init()
            ray_logger.log({"rank": hvd.rank()})
            return hvd.allreduce(torch.tensor(scale * (hvd.rank() + 1) ** power), op=hvd.Sum).item()

        executor = RayExecutor(RayExecutor.create_settings(200), num_workers=2, use_gpu=True)
        executor.start(Counter, [5], {"step": 2}, extra_env_vars={"GREETING": 7})
        assert executor.execute(lambda c: hvd.allgather_object(c.value)) == [[5, 7]] * 2
        assert executor.execute_single(lambda counter: counter.value) == 5
        heard = []
        assert executor.run(total, [10], {"power": 2}, callbacks=[heard.append]) == [50, 50]
        assert sorted(item["rank"] for item in heard) == [0, 1]
        assert ray.get(executor.run_remote(total, [1])) == [3, 3]
        names = "GREETING", "HOROVOD_LOCAL_RANK", "HOROVOD_GLOO_RENDEZVOUS_ADDR"
        assert executor.run(lambda: [os.environ[name] for name in names]) == [
            ["7", "0", "127.0.0.1"],
            ["7", "1", "127.0.0.1"],
        ]
        visible = executor.run(lambda: (os.environ["CUDA_VISIBLE_DEVICES"], ray.get_gpu_ids()))
        assert {text for text, _ in visible} == {",".join(str(own[0]) for _, own in visible)}

        def fail():
            if os.environ["HOROVOD_RANK"] == "1":
                raise KeyError("the first cause")
            total(1)

        for _ in ("while rank 0 is in a collective", "while rank 0 is in init()"):
            with pytest.raises(KeyError, match="the first cause"):
                executor.run(fail)
        assert executor.run(total, [2]) == [6, 6]

        with pytest.raises(ray.exceptions.RayActorError):
            executor.run(lambda: os._exit(1) if hvd.rank() else total(1))
        executor.shutdown()
        with pytest.raises(RuntimeError, match=r"Call start\(\) first"):
            executor.run(total, [1])
        whole = ray.util.placement_group([{"CPU": 2, "GPU": 2}])
        assert whole.wait(100)
        ray.util.remove_placement_group(whole)

    driver(work)


def test_what_cannot_work_is_refused(driver):
    def work():
        import ray

        from horovod.ray import ElasticRayExecutor, RayExecutor

        settings = RayExecutor.create_settings(placement_group_timeout_s=0.2)
        with pytest.raises(TimeoutError, match="could not place 3 ranks of 1 CPU"):
            RayExecutor(settings, num_workers=3).start()
        assert {g["state"] for g in ray.util.placement_group_table().values()} == {"REMOVED"}
        for options, words in [
            ({}, "either num_workers or num_hosts"),
            ({"num_workers": 1, "num_hosts": 1}, "either num_workers or num_hosts"),
            ({"num_workers": 0}, "1 or more"),
            ({"num_workers": 1, "gpus_per_worker": 1}, "use_gpu=False"),
        ]:
            with pytest.raises(ValueError, match=words):
                RayExecutor(settings, **options)
        for call in (
            lambda: RayExecutor(settings, min_workers=1),
            ElasticRayExecutor.create_settings,
        ):
            with pytest.raises(NotImplementedError, match="roundel run --min-np"):
                call()

    driver(work)


@pytest.mark.long
def test_two_nodes():
    def work():
        import torch

        import horovod.torch as hvd
        from horovod.ray import RayExecutor

        def place():
            hvd.init()
            total = hvd.allreduce(torch.tensor(2 ** hvd.rank()), op=hvd.Sum).item()
            given = [int(os.environ[f"HOROVOD_{kind}_RANK"]) for kind in ("CROSS", "LOCAL")]
            assert given == [hvd.cross_rank(), hvd.local_rank()]
            return *given, total

        settings = RayExecutor.create_settings(200, nics={"lo"})
        executor = RayExecutor(settings, num_hosts=2, num_workers_per_host=2)
        executor.start()
        return executor.run(place)

    hosts.require(hosts.unavailable())
    with ray_driver({"num_cpus": 2}, {"num_cpus": 2}) as call:
        assert call(work) == [(0, 0, 15), (0, 1, 15), (1, 0, 15), (1, 1, 15)]


@pytest.mark.long
def test_inside_a_placement_group(driver):
    def work():
        import ray
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        @ray.remote(num_cpus=0)
        def trial():
            import horovod.torch as hvd
            from horovod.ray import RayExecutor

            executor = RayExecutor(RayExecutor.create_settings(200), num_workers=2)
            executor.start()
            ranks = executor.run(lambda: hvd.init() or hvd.allgather_object(hvd.rank()))
            executor.shutdown()
            return ranks

        group = ray.util.placement_group([{"CPU": 1}] * 2)  # All that the cluster has.
        strategy = PlacementGroupSchedulingStrategy(group)
        assert ray.get(trial.options(scheduling_strategy=strategy).remote()) == [[0, 1]] * 2
        ray.util.remove_placement_group(group)

    driver(work)


@pytest.mark.long
def test_the_calls_that_ray_train_makes(driver):
    def work():
        import ray

        import horovod.torch as hvd
        from horovod.ray import BaseHorovodWorker, RayExecutor
        from horovod.ray.runner import Coordinator
        from horovod.ray.utils import detect_nics, nics_to_env_var

        settings = RayExecutor.create_settings()
        workers = [ray.remote(BaseHorovodWorker).remote(rank, 2) for rank in range(2)]
        coordinator = Coordinator(settings)
        for rank, worker in enumerate(workers):
            coordinator.register(
                *ray.get([worker.hostname.remote(), worker.node_id.remote()]), rank
            )
        assert len(coordinator.hostnames) == 1
        places, common = coordinator.finalize_registration(), coordinator.establish_rendezvous()
        nics = detect_nics(settings, all_host_names=coordinator.hostnames, node_workers=workers)
        for rank, worker in enumerate(workers):
            worker.update_env_vars.remote(places[rank] | common | nics_to_env_var(nics))
        calls = [w.execute.remote(lambda _: hvd.init() or hvd.allgather_object(7)) for w in workers]
        assert ray.get(calls) == [[7, 7]] * 2

    driver(work)
