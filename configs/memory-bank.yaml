# Earlier batches' embeddings as more candidates, a sample of them each step.
negatives: bank
queue_size: 1024
queue_sample: 128
