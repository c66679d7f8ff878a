"""Losses and sources of negatives: tensors in, tensors out."""
