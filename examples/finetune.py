"""Fine-tune a Hugging Face language model on a text file.

roundel run -np 2 python examples/finetune.py notes.txt --output tuned
"""

import argparse
import codecs
import math
from pathlib import Path

import torch
import transformers
from rich.progress import track

import roundel


def parse_arguments():
    def positive(text):
        if int(text) < 1:
            raise argparse.ArgumentTypeError("must be 1 or more")
        return int(text)

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path, help="a file in UTF-8, or in UTF-16 with a BOM")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--output", type=Path, default=Path("finetuned"), help="a new folder")
    parser.add_argument("--epochs", type=positive, default=1)
    parser.add_argument("--batch", type=positive, default=4, help="blocks for each rank")
    parser.add_argument("--block", type=positive, default=128, help="tokens in a block")
    parser.add_argument("--lr", type=float, default=5e-5)
    args = parser.parse_args()
    if args.output.is_file() or any(args.output.glob("*")):
        parser.error(f"{args.output} is in use; choose another --output")
    try:
        data = args.text.read_bytes()
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return args, data.decode("utf-16" if wide else "utf-8-sig").replace("\r\n", "\n")
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {args.text}: {error}")


@torch.no_grad()
def perplexity(model, blocks, batch):
    """Over all of `blocks`, each of which one rank scores."""
    model.eval()
    total = torch.zeros((), device=roundel.device())
    for part in blocks[roundel.rank() :: roundel.size()].to(total.device).split(batch):
        if len(part):
            total += model(part, labels=part).loss * len(part)
    return math.exp(roundel.allreduce(total, op=roundel.Sum) / len(blocks))


def main():
    args, text = parse_arguments()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    roundel.init()
    rank, size, device = roundel.rank(), roundel.size(), roundel.device()
    torch.manual_seed(rank)

    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    model.to(device)
    longest = getattr(model.config, "max_position_embeddings", args.block)
    if not 2 <= args.block <= longest:
        raise SystemExit(f"--block must be from 2 to {longest} for {args.model}")

    tokens = torch.tensor(tokenizer(text)["input_ids"], dtype=torch.long)
    blocks = tokens[: len(tokens) - len(tokens) % args.block].view(-1, args.block)
    held_out = max(len(blocks) // 10, 1)
    train, test = blocks[:-held_out], blocks[-held_out:]
    share = min(args.batch, len(train) // size)
    if not share:
        raise SystemExit(
            f"{args.text} has {len(tokens)} tokens, and {size} ranks need "
            f"{(size + 1) * args.block}. Use more text or a smaller --block."
        )

    optimizer = roundel.DistributedOptimizer(torch.optim.AdamW(model.parameters(), args.lr), model)
    before = perplexity(model, test, args.batch)
    model.train()
    for epoch in range(args.epochs):
        order = torch.randperm(len(train), generator=torch.Generator().manual_seed(epoch))
        batches = order[: len(order) - len(order) % (share * size)].view(-1, size, share)
        for batch in track(batches, f"Epoch {epoch + 1}", disable=rank != 0):
            part = train[batch[rank]].to(device)
            optimizer.zero_grad()
            model(part, labels=part).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)  # Sees averaged gradients.
            optimizer.step()
    after = perplexity(model, test, args.batch)

    if rank == 0:
        model.save_pretrained(args.output)
        tokenizer.save_pretrained(args.output)
        print(f"saved to {args.output}")
        print(f"held-out perplexity: {before:.1f} -> {after:.1f}")


if __name__ == "__main__":
    main()
