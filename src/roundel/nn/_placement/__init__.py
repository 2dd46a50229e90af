"""Puts the parts of a model on devices, and reports where a forward pass ran."""
