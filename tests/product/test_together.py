"""A language model trained with many features at once, against simpler runs."""

import os
import random
import signal

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

import roundel
from tests.elastic.training import worker
from tests.support.forked import run_elastic
from tests.support.loading import forked

pytestmark = pytest.mark.long

WORDS, SAMPLES, BATCH, EPOCHS = 37, 21, 5, 3  # An epoch's last batch has one sample.
STEPS = 15


class Sentences:
    """Each read cuts its sentence at a random place."""

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        return (torch.arange(random.randint(2, 9)) * 3 + index) % WORDS


def pad(rows):
    labels = pad_sequence(rows, batch_first=True, padding_value=-100)
    return {"input_ids": labels.clamp(min=0), "attention_mask": labels >= 0, "labels": labels}


class Run:
    """`options` go to the distributed optimizer."""

    def __init__(self, *, vocabulary=False, dropout=0.0, workers=0, dtype=torch.float32, **options):
        import transformers

        sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
        config = transformers.LlamaConfig(
            vocab_size=WORDS,
            num_hidden_layers=1,
            tie_word_embeddings=True,
            attention_dropout=dropout,
            **sizes,
        )
        torch.manual_seed(0)
        self.model, self.vocabulary = transformers.LlamaForCausalLM(config).to(dtype), vocabulary
        torch.manual_seed(roundel.rank())
        if vocabulary:
            roundel.nn.shard_vocabulary(self.model)
        if options.pop("frozen", False):
            self.model.get_input_embeddings().requires_grad_(False)
        trained = [p for p in self.model.parameters() if p.requires_grad]
        wrap = options.pop("wrap", roundel.DistributedOptimizer)
        self.optimizer = wrap(torch.optim.AdamW(trained, 0.01, eps=1e-4), self.model, **options)
        self.schedule = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, STEPS)
        self.loader = roundel.DataLoader(
            Sentences(), global_batch_size=BATCH, shuffle=True, collate_fn=pad, **forked(workers)
        )

    def saver(self, folder, **options):
        objects = {"loader": self.loader, "schedule": self.schedule}
        return roundel.checkpoint.Checkpointer(
            folder, self.model, self.optimizer, every_steps=2, **objects, **options
        )

    def train(self, after_step=lambda: None):
        for _ in self.loader.epochs(EPOCHS):
            for batch in self.loader:
                if not self.loader.weight:
                    batch["labels"].fill_(-100)
                tokens = roundel.allreduce((batch["labels"][:, 1:] >= 0).sum(), op=roundel.Sum)
                self.optimizer.zero_grad()
                loss = self.model(**batch, num_items_in_batch=tokens).loss
                (loss * (1 if self.vocabulary else roundel.size())).backward()
                roundel.nn.clip_grad_norm_(self.model.parameters(), 0.5)
                self.optimizer.step()
                self.schedule.step()
                after_step()
        if self.vocabulary:
            roundel.nn.unshard_vocabulary(self.model)
        return {name: value.clone() for name, value in self.model.state_dict().items()}

    def crash(self, victim, step):
        if (worker(), self.schedule.last_epoch) == (victim, step):
            os.kill(os.getpid(), signal.SIGKILL)


class Crash(Exception):
    pass


def train_until(folder, options, last_step=None, saving=None):
    """Resume, and train to the end, or drop everything after `last_step`."""
    run = Run(**options)
    saver = run.saver(folder, signals=(), **saving or {})
    assert saver.resume() == (last_step is None)

    def after_step():
        saver.step()
        if saver.steps == last_step:
            raise Crash

    try:
        return run.train(after_step)
    except Crash:
        return None
    finally:
        saver.close()


def check_close(weights, expected, options):
    if "compression" in options or "dtype" in options:
        # The weights move by 0.026 on average. An unbroken run at 8 bits is off by 0.002.
        errors = torch.cat([(weights[name] - expected[name]).flatten() for name in expected])
        assert errors.float().abs().mean() < 0.003
    else:
        torch.testing.assert_close(weights, expected, rtol=0, atol=1e-5)


INT8 = {"compression": roundel.Compression.int8}
HALF = {"dtype": torch.bfloat16, "master_weights": True}
MIXES = {
    "int8, vocabulary": INT8 | {"vocabulary": True},
    "state, int8, workers": INT8 | {"shard": "state", "workers": 1},
    "gradients, int8, vocabulary": INT8 | {"shard": "gradients", "vocabulary": True},
    "within hosts, int8": INT8 | {"shard": "gradients", "shard_within": "host"},
    "half, gradients, vocabulary": HALF | {"shard": "gradients", "vocabulary": True},
    "half, state, int8": HALF | INT8 | {"shard": "state"},
    "frozen, state, vocabulary": {"frozen": True, "shard": "state", "vocabulary": True},
}


@pytest.mark.parametrize("mix", MIXES)
def test_a_resumed_run_has_the_unbroken_runs_bits(ranks, tmp_path, mix):
    job, options = ranks("aabb"), MIXES[mix] | {"dropout": 0.1}
    saving = {"trainable_only": "frozen" in options}
    whole = job.run(lambda: Run(**options).train())
    job.run(train_until, tmp_path, options, 7, saving)
    resumed = job.run(train_until, tmp_path, options, None, saving)
    torch.testing.assert_close(resumed, whole[:1] * 4, rtol=0, atol=0)


def test_so_has_each_replica_under_diloco(ranks, tmp_path):
    job = ranks("aab")
    options = {"wrap": roundel.DiLoCo, "every": 4, "delay": 2, "dropout": 0.1, **INT8}
    whole = job.run(lambda: Run(**options).train())
    job.run(train_until, tmp_path, options, 7)
    torch.testing.assert_close(job.run(train_until, tmp_path, options), whole, rtol=0, atol=0)


@pytest.mark.parametrize("mix", MIXES)
def test_a_run_resumed_on_fewer_ranks_computes_what_one_process_would(ranks, tmp_path, mix):
    options = MIXES[mix]
    plain = {
        name: options[name] for name in ("dtype", "master_weights", "frozen") if name in options
    }
    (alone,) = ranks(1).run(lambda: Run(**plain).train())
    ranks("aabb").run(train_until, tmp_path, options, 7)
    resumed = ranks("aab").run(train_until, tmp_path, options)
    check_close(resumed[0], alone, options)
    torch.testing.assert_close(resumed[1:], resumed[:1] * 2, rtol=0, atol=0)


@pytest.mark.parametrize(
    "options", [{"workers": 1}, {"shard": "gradients"}, {"shard": "state", **INT8}], ids=str
)
def test_an_elastic_job_with_a_checkpointer_loses_a_host(ranks, tmp_path, options):
    def work():
        roundel.init()
        run = Run(**options)
        saver = run.saver(tmp_path)
        state = roundel.elastic.TorchState(
            run.model, run.optimizer, loader=run.loader, schedule=run.schedule, saver=saver
        )

        def after_step():
            run.crash(0, 7)
            saver.step()
            state.commit()

        @roundel.elastic.run
        def loop(state):
            if not saver.steps:
                saver.resume()
            weights = run.train(after_step)
            saver.close()
            return weights, saver.steps

        return loop(state)

    results, _ = run_elastic(work, 3, hosts={"a": 1, "b": 2}, min_ranks=2, cooldown_range=(99, 99))
    (alone,) = ranks(1).run(lambda: Run().train())
    assert [steps for _, steps in results] == [STEPS] * 2
    for weights, _ in results:
        check_close(weights, alone, options)
    assert max(path.name for path in tmp_path.glob("step-*")) == "step-00000014"


def test_an_elastic_job_with_a_sharded_vocabulary_goes_back_to_its_checkpoint(ranks, tmp_path):
    def work():
        roundel.init()

        @roundel.elastic.run
        def loop(state):
            run = Run(vocabulary=True, shard="gradients")
            with run.saver(tmp_path) as saver:
                saver.resume()
                return run.train(lambda: (run.crash(1, 7), saver.step(), state.commit()))

        return loop(roundel.elastic.TorchState())

    results, _ = run_elastic(work, 3, min_ranks=2, cooldown_range=(99, 99))
    torch.testing.assert_close(results, ranks(1).run(lambda: Run().train()) * 2, rtol=0, atol=1e-5)
