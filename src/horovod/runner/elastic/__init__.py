"""The part of Horovod's elastic launcher that outside code imports."""
