"""SimCSE on bert-base-uncased: STS-B before and after, and speed beside sentence-transformers' trainer."""

import time

import pandas as pd
from common import BERT, MINILM, Results, arguments, in_fresh_process, scratch
from datasets import Dataset

from scl_finetune import finetune

STEPS, BATCH = 30, 32


def quality(data, task, options):
    validation = data / "stsb" / "validation.parquet"
    settings = {"model": BERT, "mode": "simcse", "report": False} | options
    metrics = finetune(task=task, data_dir=data, validation=validation, output_dir=scratch(), **settings).metrics
    return {"before": metrics["untrained"]["spearman"], **metrics["validation"]}


def ours(model, texts):
    settings = {
        "mode": "simcse",
        "batch_size": BATCH,
        "max_steps": STEPS,
        "freeze_embeddings": False,
        "crop": 512,
        "report": False,
    }
    return {"seconds": finetune(train=texts, model=model, output_dir=scratch(), **settings).metrics["train"]["seconds"]}


def peer(model, texts):
    import sentence_transformers as st
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    encoder = st.SentenceTransformer(model)
    args = st.SentenceTransformerTrainingArguments(
        scratch(), per_device_train_batch_size=BATCH, max_steps=STEPS, save_strategy="no", report_to="none"
    )
    rows = Dataset.from_dict({"anchor": texts, "positive": texts})
    trainer = st.SentenceTransformerTrainer(encoder, args, rows, loss=MultipleNegativesRankingLoss(encoder))
    start = time.perf_counter()
    trainer.train()
    return {"seconds": time.perf_counter() - start}


if __name__ == "__main__":
    options = arguments(__doc__, "unsupervised", "supervised", "speed").parse_args()
    results = Results(options.results, "simcse")
    for part, task, settings in [
        ("unsupervised", "wiki_sentences", {"max_steps": 300}),
        ("supervised", "nli_triplets", {"max_steps": 32, "best_metric": "last"}),
    ]:
        if part in options.parts:
            results.measure(quality, options.data, task, settings, part=part)
    texts = list(
        pd.read_parquet(options.data / "wiki_sentences" / "train.parquet").text.sample(STEPS * BATCH, random_state=0)
    )
    for name, contender in [("sentence-transformers", peer), ("ours", ours)] if "speed" in options.parts else []:
        results.measure(in_fresh_process, contender, MINILM, texts, part="speed", method=name)
    print(results.frame().to_string())
