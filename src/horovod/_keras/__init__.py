"""What horovod.keras and horovod.tensorflow share. Nothing here imports a back end until asked."""
