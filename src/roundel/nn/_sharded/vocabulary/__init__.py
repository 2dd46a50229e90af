"""Shards the embedding and the head of a Hugging Face causal language model.

Nothing here imports `transformers`. It relies on the models' public methods, and checks by a trial
run that a model uses its two layers in a way that the sharded ones reproduce.
"""
