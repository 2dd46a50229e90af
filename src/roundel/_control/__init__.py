"""The control plane: small messages between ranks, apart from the data of collectives."""
