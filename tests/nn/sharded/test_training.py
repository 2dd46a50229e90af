"""One optimizer over a data-parallel backbone and a sharded head."""

import copy
import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.nn.utils import clip_grad_norm_ as imported_early
from torch.utils.checkpoint import checkpoint

import roundel
from roundel._training.locality import locality_of
from tests.support.sharded import Net, assert_close, assert_same_weights, batch, own_rows, train


def wrapped(model, kind=torch.optim.SGD, **options):
    optimizer = kind(model.parameters(), lr=0.1, weight_decay=0.01)
    return roundel.DistributedOptimizer(optimizer, model, check_every=1, **options)


def plain(model, kind=torch.optim.SGD):
    return kind(model.parameters(), lr=0.1, weight_decay=0.01)


@pytest.mark.parametrize("rows", [[12], [6, 6], [5, 0, 7]])
def test_both_gradients_equal_the_dense_models(ranks, rows):
    def work():
        model, dense = Net(True), Net(False)
        optimizer = wrapped(model)
        inputs, labels = batch(0, 12)
        model(inputs[own_rows(rows)], labels[own_rows(rows)]).backward()
        dense(inputs, labels).backward()
        for actual, expected in zip(model.backbone.parameters(), dense.parameters(), strict=False):
            assert_close(actual.grad, expected.grad)
        assert_close(model.head.weight.grad, dense.head.weight.grad[model.head.shard])
        optimizer.step()

    ranks(len(rows)).run(work)


@pytest.mark.parametrize(
    ("hosts", "spread"), [(3, "all"), ("aabb", "host"), ("ab", "host"), (4, "odd and even")]
)
def test_training_with_clipping_equals_one_process(ranks, hosts, spread):
    def work():
        options = {} if spread == "all" else {"process_set": spread}
        if spread == "odd and even":
            sets = [roundel.add_process_set(members) for members in ([0, 2], [1, 3])]
            options = {"process_set": sets[roundel.rank() % 2]}
        for clip, order in [
            (roundel.nn.clip_grad_norm_, 2),
            (imported_early, 1),
            (imported_early, "inf"),
        ]:
            model, dense, norms = Net(True, **options), Net(False), []

            def clipped(model, clip=clip, order=order, norms=norms):
                norms.append(clip(model.parameters(), 0.05, order))

            train(model, wrapped(model), range(3), clipped)
            train(dense, plain(dense), range(3), clipped)
            assert min(norms) > 0.05
            assert_close(torch.stack(norms[:3]), torch.stack(norms[3:]))
            assert len(set(roundel.allgather_object(norms[0].item()))) == 1
            assert_same_weights(model, dense)
        assert len(model.head.shard) in {"all": (4, 5)}.get(
            spread, (13,) if hosts == "ab" else (6, 7)
        )

    ranks(hosts).run(work)


def test_clipping_reports_another_shards_infinity(ranks):
    def work():
        model = Net(True)
        model(*batch(0, 3)).backward()
        model.head.weight.grad[0, 0] = math.inf if roundel.rank() else 0
        with pytest.raises(RuntimeError, match=r"norm of order 2\.0 is inf"):
            roundel.nn.clip_grad_norm_(model.parameters(), 1, error_if_nonfinite=True)

    ranks(2).run(work)


@pytest.mark.parametrize("hosts", ["aa", "aabb"])
def test_grad_scaler_skips_on_all_ranks_when_one_shard_overflows(ranks, hosts):
    def work():
        model, dense = Net(True, dtype=torch.float32, process_set="host"), Net(False)
        dense.load_state_dict(Net(False, dtype=torch.float32).state_dict())
        optimizer, scaler = wrapped(model), torch.amp.GradScaler("cpu", init_scale=1024)
        for step in range(3):
            spoilt = step == 1 and roundel.rank() == 1
            hook = model.head.weight.register_hook(lambda g, s=spoilt: g + math.inf if s else g)
            inputs, labels = (
                x.tensor_split(roundel.size())[roundel.rank()] for x in batch(step, 11)
            )
            optimizer.zero_grad()
            scaler.scale(model(inputs, labels)).backward()
            scaler.step(optimizer)
            scaler.update()
            hook.remove()
        train(dense, plain(dense), [0, 2])
        assert scaler.get_scale() == 512
        assert_same_weights(model, dense, 1e-5)

    ranks(hosts).run(work)


def test_shards_stay_marked_when_pytorch_replaces_them(ranks):
    def assigned(model):
        model.load_state_dict(Net(False).state_dict(), assign=True)
        return model

    def through_meta(model):
        model.to("meta").to_empty(device="cpu").load_state_dict(Net(False).state_dict())
        return model

    def work():
        dense = Net(False)
        train(dense, plain(dense), range(2), lambda m: imported_early(m.parameters(), 0.1))
        for change in (copy.deepcopy, assigned, through_meta):
            model = change(Net(True))
            assert all(locality_of(p).shards.size() == 2 for p in model.head.parameters())
            train(model, wrapped(model), range(2), lambda m: imported_early(m.parameters(), 0.1))
            assert_same_weights(model, dense)

    ranks(2).run(work)


def test_master_weights_get_unrounded_gradients(ranks):
    def work():
        head = roundel.nn.ShardedClassifier(5, 13, dtype=torch.bfloat16)
        exact = copy.deepcopy(head).float()
        optimizer = wrapped(head, master_weights=True)
        inputs, labels = batch(roundel.rank(), 4)
        for layer in (head, exact):
            layer(inputs.bfloat16(), labels).backward()
        assert torch.equal(head.weight.grad, exact.weight.grad)
        optimizer.step()

    ranks(2).run(work)


@pytest.mark.long
def test_the_example_learns_and_resumes_on_fewer_ranks(tmp_path):
    example = Path(__file__).parents[3] / "examples" / "large_classifier.py"
    for size, steps in [(3, 150), (2, 300)]:
        command = [
            sys.executable,
            "-m",
            "roundel",
            "run",
            "-np",
            str(size),
            sys.executable,
            example,
        ]
        command += ["--classes", "2003", "--steps", str(steps), "--checkpoint", tmp_path / "saved"]
        output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "Resumed at step 150" in output
    assert float(output.split("top-1 ")[1].split("%")[0]) > 80


@pytest.mark.parametrize("reentrant", [False, True])
def test_accumulation_recomputation_and_a_broadcast_of_the_state_dict(ranks, reentrant):
    def work():
        model, dense = Net(True, process_set="host"), Net(False)
        optimizer, other = wrapped(model, backward_passes_per_step=2), plain(dense)
        roundel.broadcast_parameters(model.state_dict(), 0)
        for step in range(2):
            inputs, labels = batch(step, 11)
            mine = own_rows([3, 0, 6, 2])
            own = inputs[mine].requires_grad_(), labels[mine]
            checkpoint(model, *own, use_reentrant=reentrant).backward()
            dense(inputs, labels).backward()
        optimizer.step()
        other.step()
        assert_same_weights(model, dense)

    ranks("aabb").run(work)
