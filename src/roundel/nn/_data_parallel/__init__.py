"""`DataParallel`: one process, one batch, several devices."""
