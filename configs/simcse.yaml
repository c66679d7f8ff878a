# Unlabelled text, with two dropout views.
mode: simcse
