"""An elastic session in which rank 0 is killed between two commits."""

import os
import signal

import tensorflow.compat.v1 as tf

import horovod.tensorflow as hvd

tf.disable_v2_behavior()
hvd.init()

weight = tf.get_variable("weight", initializer=100.0 * hvd.rank())
rate = tf.placeholder(tf.float32, [])
optimizer = hvd.DistributedOptimizer(tf.train.GradientDescentOptimizer(rate), op=hvd.Sum)
train_op, size = optimizer.minimize(-weight), hvd.size_op()
sizes = []


@hvd.elastic.run
def train(state):
    sizes.append(int(session.run(size)))
    while state.batch < 10:
        if (state.batch, hvd.rank(), hvd.size()) == (7, 0, 3):
            os.kill(os.getpid(), signal.SIGKILL)
        session.run(train_op, {rate: 1.0})
        state.batch += 1
        if state.batch % 5 == 0:
            state.commit()


with tf.Session() as session:
    session.run(tf.global_variables_initializer())
    train(hvd.elastic.TensorFlowState(batch=0))
    print("sizes", *sizes, "weight", session.run(weight))
