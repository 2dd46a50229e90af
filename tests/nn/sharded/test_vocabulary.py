"""`shard_vocabulary` against the dense model in one process.

Importing `transformers` takes seconds, so all tests share two ranks and none expects one to fail.
"""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional

import roundel
from roundel._training.locality import locality_of
from roundel.nn import shard_vocabulary, unshard_vocabulary
from tests.support.c10d import default_group
from tests.support.language_models import (
    WORDS,
    assert_same_model,
    build,
    check_training,
    mine,
    sharded_and_dense,
    tokens,
    train,
)
from tests.support.sharded import assert_close


def is_tied(model):
    return model.get_input_embeddings().weight is model.get_output_embeddings().weight


@pytest.mark.parametrize(
    ("kind", "tied"),
    [
        ("llama", False),
        ("gemma2", True),  # It scales its embedding and caps its logits.
        ("qwen2", True),
        ("qwen3", False),
        ("gpt2", True),
        ("cohere", True),  # It scales its logits.
        ("phi", False),  # Its head has a bias.
    ],
)
def test_training_and_saving_equal_the_dense_model(ranks, tmp_path, kind, tied):
    def work():
        model, dense = check_training(kind, tie_word_embeddings=tied)
        assert is_tied(model) == tied and len(model.lm_head.weight) == 51 - roundel.rank()
        for part in (model, model.base_model):
            with pytest.raises(roundel.RoundelError, match="unshard_vocabulary"):
                part.save_pretrained(tmp_path / "half")
        unshard_vocabulary(model)
        assert list(map(type, model.modules())) == list(map(type, dense.modules()))
        assert is_tied(model) == tied and not any(map(locality_of, model.parameters()))
        assert_close(model(**tokens(7)).logits, dense(**tokens(7)).logits, 1e-5)
        model.save_pretrained(folder := tmp_path / str(roundel.rank()))
        assert_same_model(type(dense).from_pretrained(folder), dense)

    ranks(2).run(work)
    assert not (tmp_path / "half").exists()


def test_generate_with_prompts_and_lengths_that_differ_between_ranks(ranks):
    def work():
        rank = roundel.rank()
        for kind, options in [
            ("gemma2", {}),
            ("llama", {"num_beams": 2 + rank}),
            ("qwen2", {"do_sample": True}),
            ("gpt2", {"token_type_ids": torch.ones(2, 5).long()} if rank else {}),
        ]:
            results = []
            for model in sharded_and_dense(kind):
                torch.manual_seed(rank)
                prompt = torch.randint(3, WORDS, (1 + rank, 3 + 2 * rank))
                results.append(
                    model.eval().generate(prompt, max_new_tokens=2 + 5 * rank, **options)
                )
            assert torch.equal(*results)

    ranks(2).run(work)


def test_the_ways_to_call_a_model(ranks):
    def work():
        model, dense = sharded_and_dense("gemma2")
        batch = tokens(0)
        own, expected = mine(batch), dense(**batch).loss.double()
        shifted = functional.pad(own["labels"], (0, 1), value=-100)[:, 1:]
        embedded = {"input_ids": None, "inputs_embeds": model.model.embed_tokens(own["input_ids"])}
        with torch.inference_mode():
            evaluated = model(**own).loss
        for loss in [
            evaluated,
            model(**own, return_dict=False)[0],
            model.forward(**own)["loss"],  # As PEFT calls it.
            model(own["input_ids"], own["attention_mask"], None, None, None, own["labels"]).loss,
            model(**own | embedded).loss,
            model(**own | {"labels": own["input_ids"]}, shift_labels=shifted).loss,
            copy.deepcopy(model)(**own).loss,
            pickle.loads(pickle.dumps(model))(**own).loss,
        ]:
            assert_close(loss, expected, 1e-6)
        unshard_vocabulary(copy.deepcopy(model))
        with pytest.raises(ValueError, match="rank 1: the id 101 is out of range"):
            model(**own | {"input_ids": own["input_ids"].clamp(min=WORDS * roundel.rank())})
        with pytest.raises(roundel.MismatchError, match="num_items_in_batch"):
            model(**own, num_items_in_batch=5 + roundel.rank())
        assert_close(model(**own).loss, expected, 1e-6)

    ranks(2).run(work)


def test_accumulation_with_a_filler_batch_and_recomputed_activations(ranks):
    def work():
        model, dense = sharded_and_dense("llama")
        model.gradient_checkpointing_enable()
        optimizer = torch.optim.SGD(model.parameters(), 0.5)
        optimizer = roundel.DistributedOptimizer(optimizer, model, backward_passes_per_step=2)
        batches = [tokens(0), tokens(1, (9, 4))]
        batches[1]["labels"][1] = -100  # Rank 1's row is a filler.
        whole = {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}
        count = (whole["labels"][:, 1:] != -100).sum()
        for batch in batches:
            model(**mine(batch), num_items_in_batch=count).loss.backward()
        optimizer.step()
        dense(**whole).loss.backward()
        torch.optim.SGD(dense.parameters(), 0.5).step()
        assert_same_model(model, dense)

    ranks(2).run(work)


def test_a_loss_of_ones_own_on_the_logits_trains_as_in_data_parallelism(ranks):
    def work():
        models = sharded_and_dense("gemma2")
        for model in models:
            optimizer = roundel.DistributedOptimizer(torch.optim.SGD(model.parameters(), 1), model)
            own = mine(tokens(0))
            logits = model(**own | {"labels": None}).logits
            model.loss_function(logits, own["labels"], WORDS).backward()
            optimizer.step()
        assert_same_model(*models)

    ranks(2).run(work)


def test_distributed_data_parallel_is_refused(ranks):
    def work():
        model = shard_vocabulary(build("llama", vocab_size=WORDS + 1))
        with (
            default_group("gloo"),
            pytest.raises(roundel.RoundelError, match="DistributedOptimizer"),
        ):
            nn.parallel.DistributedDataParallel(model)(**mine(tokens(0)))

    ranks(2).run(work)


def adam(model, **options):
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3)
    return roundel.DistributedOptimizer(optimizer, model, **options)


def test_training_goes_on_after_an_export_and_after_a_checkpoint(ranks, tmp_path):
    def work():
        dense = build("gpt2")
        train(dense, torch.optim.AdamW(dense.parameters(), 0.01, eps=1e-3), range(3), dict)
        model = shard_vocabulary(build("gpt2", seed=roundel.rank()))
        train(model, optimizer := adam(model), [0])
        shard_vocabulary(unshard_vocabulary(model))
        train(model, optimizer, [1])
        roundel.checkpoint.save(tmp_path, model, optimizer)
        for resumed in (shard_vocabulary(build("gpt2", seed=5)), build("gpt2", seed=5)):
            roundel.checkpoint.load(tmp_path, resumed, optimizer := adam(resumed))
            is_sharded = hasattr(resumed.lm_head, "shard")
            train(resumed, optimizer, [2], mine if is_sharded else dict)
            assert_same_model(resumed, dense)
            assert is_tied(resumed)

    ranks(2).run(work)


def _with_logits(change):
    """Qwen 2 with `change(model, features, logits)` between its head and its loss."""
    model = build("qwen2")

    def forward(input_ids, labels, **_):
        output = model.model(input_ids)
        output["logits"] = change(model, output[0], model.lm_head(output[0]))
        output["loss"] = model.loss_function(output["logits"], labels, WORDS)
        return output

    model.forward = forward
    return model


def _changed(change):
    change(model := build("llama"))
    return model


class _ByIdEmbedding(nn.Embedding):
    def forward(self, ids):
        return super().forward(ids) * (ids != 77)[..., None]


def test_what_cannot_be_converted_exactly_is_refused_and_left_as_it_was(ranks):
    def smoothed(logits, labels, vocab_size, **_):
        return functional.cross_entropy(logits[0, :-1], labels[0, 1:], label_smoothing=0.01)

    def work():
        by_id = _ByIdEmbedding(WORDS, 16, dtype=torch.float64)
        for model, message in [
            (build("mixtral", output_router_logits=True).float(), "adds a term of its own"),
            (_with_logits(lambda m, x, z: z.clamp(-20, 20)), "changes its logits"),
            (_with_logits(lambda m, x, z: z.index_fill(2, torch.tensor(9), -1e9)), "changes its"),
            (_with_logits(lambda m, x, z: z + 0 * m.lm_head.weight.sum()), "in other ways"),
            (_with_logits(lambda m, x, z: z + 0 * m.lm_head(x)), "in other ways"),
            (_changed(lambda m: setattr(m, "loss_function", smoothed)), "not the mean cross-ent"),
            (_changed(lambda m: setattr(m, "lm_head", nn.Sequential(m.lm_head))), "not a plain"),
            (_changed(lambda m: setattr(m.model, "also", m.lm_head.weight)), '"model" shares a'),
            (_changed(lambda m: m.set_input_embeddings(by_id)), "does more than look up"),
            (_changed(lambda m: m.lm_head.register_forward_hook(print)), "has hooks"),
            (_changed(lambda m: m.to("meta")), "on the meta device"),
        ]:
            before = repr(model), [x.shape for x in model.parameters()], model.loss_function
            with pytest.raises(ValueError, match=f"cannot convert this .* exactly: .*{message}"):
                shard_vocabulary(model)
            assert before == (
                repr(model),
                [x.shape for x in model.parameters()],
                model.loss_function,
            )
            assert all(module.training for module in model.modules())

        model = build("mixtral").float()
        for other in (nn.Linear(2, 2), model.model, "gpt2"):
            with pytest.raises(TypeError, match="takes a Hugging Face causal language model"):
                shard_vocabulary(other)
        with pytest.raises(ValueError, match="is not sharded"):
            unshard_vocabulary(model)
        with pytest.raises(ValueError, match="is sharded already"):
            shard_vocabulary(shard_vocabulary(model))
        with pytest.raises(ValueError, match="add a term of its own"):
            model(**mine(tokens(0)), output_router_logits=True)

    ranks(2).run(work)


@pytest.mark.long
def test_a_compiled_model_with_one_copy_of_its_vocabulary_on_each_host(ranks):
    def work():
        dense = build("gemma2")
        model = torch.compile(copy.deepcopy(dense), backend="eager")
        shard_vocabulary(model, process_set="host")
        train(model, adam(model), range(2))
        train(dense, torch.optim.AdamW(dense.parameters(), 0.01, eps=1e-3), range(2), dict)
        prompt = torch.tensor([[5, 6 + roundel.rank()]])
        options = {"max_new_tokens": 2 + roundel.rank()}
        assert torch.equal(model.generate(prompt, **options), dense.generate(prompt, **options))
        assert_same_model(unshard_vocabulary(model)._orig_mod, dense)

    ranks("aabb").run(work)


@pytest.mark.long
def test_a_pretrained_model_is_tuned_as_in_one_process(ranks, tmp_path):
    texts = [
        "A roundel is a circular disc used as a symbol.",
        "Yes.",
        "The quick brown fox jumps over the lazy dog, and then it goes home to sleep.",
    ]

    def work():
        import transformers

        tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
        tokenizer.pad_token = tokenizer.eos_token
        dense = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
        model = shard_vocabulary(copy.deepcopy(dense))
        batch = dict(tokenizer(texts, padding=True, return_tensors="pt"))
        batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        optimizer = roundel.DistributedOptimizer(torch.optim.SGD(model.parameters(), 2e-3), model)
        reference, losses = torch.optim.SGD(dense.parameters(), 2e-3), []
        for _ in range(3):
            for net, stepper, inputs in [
                (model, optimizer, mine(batch)),
                (dense, reference, batch),
            ]:
                stepper.zero_grad()
                (loss := net(**inputs).loss).backward()
                stepper.step()
                losses.append(loss.item())
        assert losses[::2] == pytest.approx(losses[1::2], rel=1e-4) and losses[-1] < losses[0]
        prompt = tokenizer(texts[roundel.rank()][:13], return_tensors="pt")
        options = {"max_new_tokens": 4 + 4 * roundel.rank(), **prompt}
        assert torch.equal(model.generate(**options), dense.generate(**options))
        unshard_vocabulary(model)
        if roundel.rank() == 0:
            model.save_pretrained(tmp_path)
            saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
            assert_same_model(saved, dense)
            assert is_tied(saved)

    ranks(2).run(work, timeout=900)
