# Rows of anchor, positive and perhaps negative.
mode: simcse
batch_size: 64
