# Gunel et al.'s few-shot table: compare CE with CE+SCL in one cell of it.
#   scl-finetune compare --config configs/gunel-few-shot.yaml --seeds 10
# For the other cells add --task qnli or mnli, and --shots N/classes for N = 20, 100 and 1000.
recipe: paper
model: roberta-large
task: sst2
shots: 10
