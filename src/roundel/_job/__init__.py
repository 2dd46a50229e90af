"""A job is the processes that met at a rendezvous. This package starts and ends one."""
