# A second view of each row, with tokens deleted: even a class of one row has a positive.
views: 2
augment: delete
