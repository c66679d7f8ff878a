# A queue of keys from a momentum copy of the encoder.
negatives: moco
queue_size: 1024
momentum: 0.99
