# Unlabelled text, with tokens repeated in the second view.
mode: simcse
augment: repeat
