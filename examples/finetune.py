"""Fine-tune a Hugging Face language model on a text file, in which each line is a sample.

    roundel run -np 2 python examples/finetune.py notes.txt --output tuned

Stop it at any time. The same command goes on from there, on any number of ranks.
docs/fine-tuning.md explains each part.
"""

import argparse
import codecs
import contextlib
import math
from pathlib import Path

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm

import roundel

IGNORED = -100  # The label that Hugging Face's loss leaves out.


def parse_arguments():
    def positive(text):
        if int(text) < 1:
            raise argparse.ArgumentTypeError("must be 1 or more")
        return int(text)

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("text", type=Path, help="a file in UTF-8, or in UTF-16 with a BOM")
    add("--model", default="distilbert/distilgpt2", help="a name or a folder")
    add("--output", type=Path, default=Path("finetuned"), help="a new folder, or a run to resume")
    add("--epochs", type=positive, default=1)
    add("--batch", type=positive, default=8, help="samples in a batch, for all ranks together")
    add("--accumulate", type=positive, default=1, help="batches in each step of the optimizer")
    add("--block", type=positive, default=128, help="the most tokens in a sample")
    add("--lr", type=float, default=5e-5)
    add("--workers", type=int, default=0, help="the loader's processes on each rank")
    add("--save-every", type=positive, default=500, help="steps between checkpoints")
    add("--shard", choices=["state", "gradients"], help="divide the optimizer among the ranks")
    add("--shard-vocabulary", action="store_true", help="divide the embedding and the last layer")
    add("--compression", choices=["none", "int8"], default="none", help="of gradients across hosts")
    args = parser.parse_args()
    in_use = args.output.is_file() or any(args.output.glob("*"))
    if in_use and not (args.output / "checkpoints").is_dir():
        parser.error(f"{args.output} is in use; choose another --output")
    try:
        data = args.text.read_bytes()
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return args, data.decode("utf-16" if wide else "utf-8-sig")
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {args.text}: {error}")


def make_samples(text, tokenizer, block):
    """Each line's tokens, in pieces of at most `block`. One token alone has nothing to predict."""
    lines = [line + "\n" for line in text.splitlines() if line.strip()]
    encoded = tokenizer(lines)["input_ids"] if lines else []
    pieces = (ids[start : start + block] for ids in encoded for start in range(0, len(ids), block))
    return [piece for piece in pieces if len(piece) > 1]


def pad(samples):
    """A batch as wide as its longest sample."""
    rows = [torch.tensor(sample) for sample in samples]
    labels = pad_sequence(rows, batch_first=True, padding_value=IGNORED)
    return {"input_ids": labels.clamp(min=0), "attention_mask": labels != IGNORED, "labels": labels}


def batches_of(loader):
    """A pass over `loader`, in which a filler has no token that counts."""
    for batch in loader:
        if loader.weight == 0:
            batch["labels"].fill_(IGNORED)
        yield batch


def count_tokens(batches):
    """How many tokens all ranks predict. The first of each sample is not predicted."""
    own = sum((batch["labels"][:, 1:] != IGNORED).sum() for batch in batches)
    return roundel.allreduce(own, op=roundel.Sum)


def loss_of(model, batch, tokens, args):
    """A loss whose average over the ranks is the sum of all their tokens' losses, over `tokens`."""
    loss = model(**batch, num_items_in_batch=tokens).loss
    return loss if args.shard_vocabulary else loss * roundel.size()  # Sharded, it has all ranks'.


def train_step(model, optimizer, batches, args):
    """One update from several batches, in which every token counts alike. Returns the loss."""
    tokens, total = count_tokens(batches), 0.0
    for batch in batches:
        # Gradients that wait for the last batch travel only once, but each rank holds all of them.
        wait = batch is not batches[-1] and args.shard != "gradients"
        with optimizer.no_sync() if wait else contextlib.nullcontext():
            loss = loss_of(model, batch, tokens, args)
            loss.backward()
        total += loss.detach()
    roundel.nn.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return roundel.allreduce(total).item()


@torch.no_grad()
def perplexity(model, loader, args):
    model.eval()
    total = tokens = 0
    for batch in batches_of(loader):
        total += loss_of(model, batch, 1, args)
        tokens += count_tokens([batch])
    model.train()
    return (roundel.allreduce(total) / tokens).exp().item()


def main():
    args, text = parse_arguments()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    roundel.init()
    rank, device = roundel.rank(), roundel.device()
    torch.manual_seed(rank)  # Each rank drops out other units.

    def say(message):
        if rank == 0:
            tqdm.write(message)

    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    model.to(device)
    longest = getattr(model.config, "max_position_embeddings", args.block)
    if not 2 <= args.block <= longest:
        raise SystemExit(f"--block must be from 2 to {longest} for {args.model}")
    if args.shard_vocabulary:
        roundel.nn.shard_vocabulary(model)

    samples = make_samples(text, tokenizer, args.block)
    if len(samples) < 2:
        raise SystemExit(f"{args.text} is too short: it takes two samples to train and to test.")
    held_out = max(len(samples) // 10, 1)
    options = {"global_batch_size": args.batch, "collate_fn": pad, "device": device}
    train = roundel.DataLoader(
        samples[:-held_out], shuffle=True, num_workers=args.workers, **options
    )
    test = roundel.DataLoader(samples[-held_out:], **options)

    optimizer = roundel.DistributedOptimizer(
        torch.optim.AdamW(model.parameters(), args.lr),
        model,
        shard=args.shard,
        compression=getattr(roundel.Compression, args.compression),
    )
    steps = args.epochs * math.ceil(len(train) / args.accumulate)
    schedule = transformers.get_cosine_schedule_with_warmup(optimizer, steps // 20, steps)
    before = perplexity(model, test, args)

    with roundel.checkpoint.Checkpointer(
        args.output / "checkpoints",
        model,
        optimizer,
        loader=train,
        schedule=schedule,
        every_steps=args.save_every,
        keep=2,
    ) as saver:
        if saver.resume():
            say(f"resumed at step {saver.steps} of {steps}")
        with tqdm(total=steps, initial=saver.steps, unit="step", disable=rank != 0) as bar:
            for epoch in train.epochs(args.epochs):
                pending = []
                for batch in batches_of(train):
                    pending.append(batch)
                    if len(pending) == args.accumulate or train.position == len(train):
                        loss = train_step(model, optimizer, pending, args)
                        pending = []
                        schedule.step()
                        bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
                        bar.update()
                        saver.step()
                say(f"epoch {epoch + 1}: held-out perplexity {perplexity(model, test, args):.1f}")
        saver.save()

    after = perplexity(model, test, args)
    if args.shard_vocabulary:
        roundel.nn.unshard_vocabulary(model)
    if rank == 0:
        model.save_pretrained(args.output)
        tokenizer.save_pretrained(args.output)
    say(f"saved to {args.output}")
    say(f"held-out perplexity: {before:.1f} -> {after:.1f}")


if __name__ == "__main__":
    main()
