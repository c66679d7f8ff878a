# Rows of anchor, positive and perhaps negative.
mode: simcse
projection: false
