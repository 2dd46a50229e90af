"""DiLoCo while workers die, come and go."""

import time

import pytest
import torch
from torch import nn

import roundel
from tests.elastic.test_recovery import at, kill
from tests.elastic.training import worker
from tests.support.diloco import OPTIONS, Simulation, assert_close, loss_of, network, sgd, weights
from tests.support.forked import run_elastic


@pytest.mark.parametrize(
    ("hosts", "victim"),
    [({"a": 2, "b": 1}, 0), pytest.param({"a": 2, "b": 1}, 2, marks=pytest.mark.long)],
)
def test_a_lost_worker_leaves_the_outer_steps_as_they_were(hosts, victim):
    """All ranks get the same batches, so that the result does not depend on their number."""

    def work():
        roundel.init()
        optimizer = roundel.DiLoCo(sgd(model := network(worker())), model, **OPTIONS)

        @roundel.elastic.run
        def loop(state):
            while state.last_steps < 5:
                optimizer.zero_grad()
                loss_of(model, state.steps, 0).backward()
                optimizer.step()
                at(7, [victim], kill)(state)
                state.steps += 1
                state.last_steps += state.steps > 8 and roundel.size() == 3
                if state.steps % 3 == 0:
                    state.commit()
                    time.sleep(0.02)
            return state.steps, state.regrouped, weights(model)

        state = roundel.elastic.TorchState(model, optimizer, steps=0, last_steps=0, regrouped=[])
        check = state.check_host_updates

        def check_and_record():
            try:
                check()
            except roundel.HostsUpdatedInterrupt:
                state.regrouped.append(state.steps)
                raise

        state.check_host_updates = check_and_record
        return loop(state)

    results, _ = run_elastic(work, 3, hosts=hosts, min_ranks=2)
    (steps, regrouped, _), simulation = results[0], Simulation([[0]], **OPTIONS)
    for step in range(steps):
        if step in regrouped:
            simulation.average()
        simulation.train([step])
    assert_close([result[2] for result in results], simulation.by_rank() * 3)


def test_hosts_come_and_go_and_nobody_s_training_is_lost(tmp_path):
    offer, script = tmp_path / "hosts", tmp_path / "discover.sh"
    script.write_text(f"cat '{offer}'\n")
    script.chmod(0o755)
    offer.write_text("a:2\n")
    following = {2: "a:2\nb:1\n", 3: "b:1\n"}

    def work():
        roundel.init()
        model = nn.ParameterList([torch.zeros(2**16 + 3, dtype=torch.float64)])
        inner = torch.optim.SGD(model.parameters(), 1)
        optimizer = roundel.DiLoCo(inner, model, 7, delay=3, outer_lr=1, outer_momentum=0)

        @roundel.elastic.run
        def loop(state):
            while roundel.size() > 1:
                optimizer.zero_grad()
                (model[0].sum() * (gradient := 1.0 + worker() ** 2)).backward()
                optimizer.step()
                state.total += roundel.allreduce(torch.tensor(gradient).double()).item()
                if roundel.rank() == 0:
                    (tmp_path / "next").write_text(following[roundel.size()])
                    (tmp_path / "next").rename(offer)
                time.sleep(0.02)
                state.commit()
            for _ in range(8):
                optimizer.zero_grad()
                optimizer.step()
            return worker(), state.total, model[0].detach()

        return loop(roundel.elastic.TorchState(model, optimizer, total=0.0))

    results, _ = run_elastic(work, 2, min_ranks=1, max_ranks=3, discovery_script=str(script))
    ((survivor, total, weight),) = results
    assert survivor == 2
    torch.testing.assert_close(weight, torch.full_like(weight, -total))
