"""Lets ranks run out of data at different times, and makes their replicas equal afterwards."""

from roundel._collectives import start
from roundel._collectives.objects import gather_objects
from roundel._collectives.process_set import ProcessSet, global_process_set
from roundel._training import copying
from roundel._training.reducer import reducers_in_job


def join(process_set: ProcessSet = global_process_set) -> int:
    """Say that this rank has no more batches, and wait until every rank has. Returns the last.

    Meanwhile this rank adds zeros to the others' reductions, and averages are over the ranks
    that are still active. If it has missed steps of a wrapped optimizer, all ranks then get the
    last one's parameters, buffers, optimizer state and options. Schedulers are not copied.
    """
    last = start.join(process_set)
    optimizers = {
        reducer.number: (reducer, optimizer)
        for reducer in reducers_in_job()
        if reducer.options.process_set is process_set and (optimizer := reducer.optimizer())
    }
    counts = {n: (r.ledger.steps, r.ledger.reductions) for n, (r, _) in optimizers.items()}
    everyone = gather_objects(counts, "optimizers after join()", process_set).values()
    for number, (_, optimizer) in optimizers.items():
        seen = {table.get(number) for table in everyone}
        if len(seen) > 1 and None not in seen:  # One that a rank has let go of is out of use.
            model = getattr(optimizer, "_model", None)
            weights = copying.weights_of(optimizer, model() if model else None)
            copying.copy_tensors(weights, last, process_set)
            copying.broadcast_optimizer_state(optimizer, last)
    return last
