"""Not provided: importing it says so."""

raise ImportError(
    "horovod.runner.common.service, which holds Horovod's data service and the servers of its "
    "launcher, is not part of Roundel. For a data service, use tf.data.experimental.service.",
    name=__name__,
)
