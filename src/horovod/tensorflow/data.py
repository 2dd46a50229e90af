"""Not provided: importing it says so."""

raise ImportError(
    "horovod.tensorflow.data, Horovod's data service, is not part of Roundel. Give each rank its "
    "part with dataset.shard(hvd.size(), hvd.rank()), or use tf.data.experimental.service.",
    name=__name__,
)
