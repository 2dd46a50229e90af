"""The public verbs, their handles and gradients, compression and process sets."""
