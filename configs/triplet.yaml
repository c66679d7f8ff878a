# Semi-hard triplets, mined in the batch.
loss: triplet
mining: semi-hard
distance: cosine
margin: 0.2
