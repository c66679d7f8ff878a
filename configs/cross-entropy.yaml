# No contrastive term, and all else the same: the baseline.
lambda: 0
