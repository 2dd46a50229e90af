import json
import subprocess
import sys
from unittest import mock

import pytest

from roundel._bench import gpu_steps, sharding, train

pytestmark = pytest.mark.long


def test_every_contender_trains_a_small_gpt2(fresh_ranks):
    def work():
        with mock.patch.multiple(gpu_steps, _WORDS=101, _WIDTH=12, _CONTEXT=8):
            arguments = train.MODELS["gpt2"], "cpu", True
            return sharding.time_steps(*arguments, turns=1), sharding.measure_memory(*arguments)

    seconds, memory = fresh_ranks(2).run(work)[0]
    assert seconds.keys() == {sharding.ALONE, sharding.ZERO, sharding.FSDP, *sharding.OURS}
    assert memory["peak"].keys() == seconds.keys() and min(seconds.values()) > 0


@pytest.mark.parametrize("ranks", [2, 4])
def test_sharded_gradients_need_their_share_and_two_buckets(ranks):
    options = f"-np {ranks} --models wide --only memory --no-peers --json".split()
    output = subprocess.check_output([sys.executable, "-m", "roundel", "bench", "train", *options])
    memory = json.loads(output)["results"][0]["memory"]
    found = {who: peak / memory["parameters"] for who, peak in memory["peak"].items()}
    bucket = 4 * 2048**2 / memory["parameters"]
    assert found['shard="gradients"'] < 1.05 * (2 + 16 / ranks) + 2 * bucket
    assert found['shard="gradients"'] < found['shard="state"'] < found["unsharded"]
