# Each positive against the negatives alone.
loss: infonce
