# The mean over positives inside the logarithm, which minds an outlying positive less.
loss: supcon-in
