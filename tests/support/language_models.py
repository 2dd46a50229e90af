"""Tiny Hugging Face language models, and batches for them."""

import copy

import torch

import roundel
from tests.support.sharded import assert_close

WORDS = 101
_SIZES = {
    "vocab_size": WORDS,
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "initializer_range": 0.3,
}
_LIKE_LLAMA = {"intermediate_size": 24, "num_key_value_heads": 1, "head_dim": 8}
_OPTIONS = {
    "gpt2": {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "n_positions": 32},
    "gemma2": _LIKE_LLAMA | {"final_logit_softcapping": 2.5},
}


def build(kind, seed=0, **options):
    """In float64, so that a difference from one process shows."""
    import transformers

    transformers.logging.set_verbosity_error()
    options = _SIZES | _OPTIONS.get(kind, _LIKE_LLAMA) | options
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **options)
    return transformers.AutoModelForCausalLM.from_config(config).double()


def sharded_and_dense(kind, device="cpu", **options):
    dense = build(kind, **options).to(device)
    return roundel.nn.shard_vocabulary(copy.deepcopy(dense)), dense


def tokens(step, lengths=(9, 2, 5, 9, 1), device="cpu"):
    """A global batch. Each row is padded from its length on."""
    generator = torch.Generator().manual_seed(step)
    ids = torch.randint(WORDS, (len(lengths), max(lengths)), generator=generator)
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    batch = {
        "input_ids": ids * mask,
        "attention_mask": mask.long(),
        "labels": ids.masked_fill(~mask, -100),
    }
    return {name: tensor.to(device) for name, tensor in batch.items()}


def mine(batch):
    """This rank's rows, padded only to the longest of them."""
    rows = {k: v.tensor_split(roundel.size())[roundel.rank()] for k, v in batch.items()}
    longest = rows["attention_mask"].sum(1).max()
    return {name: tensor[:, :longest] for name, tensor in rows.items()}


def train(model, optimizer, steps, share=mine):
    for step in steps:
        optimizer.zero_grad()
        model(**share(tokens(step, device=model.device))).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()


def assert_same_model(model, dense, tolerance=1e-5):
    """`transformers` computes norms and the loss in float32, hence the tolerance."""
    found, expected = model.state_dict(), dense.state_dict()
    assert list(found) == list(expected)
    for name, whole in expected.items():
        layer = model.get_submodule(name.rpartition(".")[0])
        assert_close(found[name], whole[getattr(layer, "shard", slice(None))], tolerance)


def check_training(kind, device="cpu", **options):
    """Loss, logits and three steps against the dense model in one process."""
    model, dense = sharded_and_dense(kind, device, **options)
    batch = tokens(0, device=device)
    output = model(**mine(batch))
    assert_close(output.loss, dense(**batch).loss.double(), 1e-6)
    assert output.logits is None and len(set(roundel.allgather_object(output.loss.item()))) == 1
    unlabelled = mine(batch) | {"labels": None}
    assert_close(model(**unlabelled).logits, dense(**unlabelled).logits)

    optimizer = torch.optim.SGD(model.parameters(), 0.5, momentum=0.9)
    train(model, roundel.DistributedOptimizer(optimizer, model, check_every=1), range(3))
    train(dense, torch.optim.SGD(dense.parameters(), 0.5, momentum=0.9), range(3), dict)
    assert_same_model(model, dense)
    return model, dense
