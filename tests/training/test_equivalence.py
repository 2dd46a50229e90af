"""N ranks compute what one process would: weights, optimizer state and `grad is None`."""

import pytest
import torch

from tests.training.support import Net, equals_one_process, loss_of, snapshot


@pytest.mark.parametrize("layout", [1, 2, 3, 5, "aab"])
def test_ranks_equal_one_process_after_20_steps(ranks, layout):
    def loop(who):
        model = Net(seed=who.ranks[0])  # Wrapping copies rank 0's.
        optimizer = who.wrap(torch.optim.AdamW(model.parameters(), 0.01), model)
        for step in range(20):
            optimizer.zero_grad()
            who.mean(lambda rank, step=step: loss_of(model, step, rank)).backward()
            optimizer.step()
        return snapshot(model, optimizer)

    result = equals_one_process(ranks(layout), loop)
    assert result["grads"]["spare.weight"] is False
