"""Loading a classifier, and getting its embedding and logits in one pass."""
