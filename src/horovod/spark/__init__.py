"""Not provided: importing it says so."""

raise ImportError(
    "horovod.spark is not part of Roundel, and nor are its estimators. Start the training function "
    "with horovod.run(), horovodrun or horovod.ray instead.",
    name=__name__,
)
