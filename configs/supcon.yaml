# Cross-entropy plus the supervised contrastive loss. The recipe picks what is not set here.
loss: supcon
lambda: 0.9
