# 1,024 rows end to end, in the memory of 32, through the gradient cache.
batch_size: 1024
chunk_size: 32
