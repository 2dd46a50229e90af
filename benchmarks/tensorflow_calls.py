"""TensorFlow's allreduce: one tensor in each mode, and a hundred named ones beside one group.

roundel run -np 2 python benchmarks/tensorflow_calls.py
"""

import argparse
import functools

import tensorflow as tf

import horovod.tensorflow as hvd
from roundel._bench.timing import interleave


def in_function(step, count, elements):
    x = tf.Variable(tf.ones(elements))
    return tf.function(lambda: step([x + i for i in range(1, count + 1)]), autograph=False)


def in_session(step, count, elements):
    with tf.Graph().as_default():
        x = tf.compat.v1.Variable(tf.ones(elements))
        fetch = tf.group(*step([x + i for i in range(1, count + 1)]))
        session = tf.compat.v1.Session()
        session.run(tf.compat.v1.global_variables_initializer())
    return functools.partial(session.run, fetch)


def named(tensors):
    return [hvd.allreduce(tensor, name=f"tensor {i}") for i, tensor in enumerate(tensors)]


def show(what, times):
    if hvd.rank() == 0:
        print(what, *(f"{name} {1e3 * t:.2f} ms" for name, t in times.items()), sep="  ")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tensors", type=int, default=100)
    parser.add_argument("--turns", type=int, default=15)
    options = parser.parse_args()
    hvd.init()
    if gpus := tf.config.list_physical_devices("GPU"):
        tf.config.set_visible_devices(gpu := gpus[hvd.local_rank() % len(gpus)], "GPU")
        tf.config.experimental.set_memory_growth(gpu, True)

    for elements in (2**10, 2**18, 2**22):
        x = tf.ones(elements)
        calls = {
            "eager": functools.partial(hvd.allreduce, x),
            "tf.function": in_function(hvd.grouped_allreduce, 1, elements),
            "named": in_function(named, 1, elements),
            "session": in_session(named, 1, elements),
            "tf.function without it": in_function(list, 1, elements),
        }
        show(f"one of {elements // 256} KB:", interleave(calls, turns=options.turns))

    for mode, build in {"tf.function": in_function, "session": in_session}.items():
        steps = {"grouped": hvd.grouped_allreduce, "named": named}
        calls = {name: build(step, options.tensors, 2**10) for name, step in steps.items()}
        times = interleave(calls, turns=options.turns, turn_seconds=0.1)
        ratio = times["named"] / times["grouped"]
        show(f"{options.tensors} of 4 KB, {mode}, named / grouped = {ratio:.1f}:", times)


if __name__ == "__main__":
    main()
