"""What `horovod.*` needs from Roundel beyond its public names.

An adapter gives Roundel the interface of another library: it holds that library's names, and
converts its tensors. This package is the only private part of Roundel that an adapter may import.

- `runtime` has what a rank needs.
- `kvstore` has what a framework's optimizers need to run inside a KVStore.
- `launcher` has what `horovodrun` and the Ray executor need. It does not import PyTorch, and ranks
  never load it.

Nothing here is promised to users. Prefer a public name wherever one serves.
"""

from roundel._log import log

__all__ = ["log"]
