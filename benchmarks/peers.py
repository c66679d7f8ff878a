"""The tools that we compare with, each called as its own documentation says."""

import math
import tempfile
import time

import numpy as np
import pandas as pd
import transformers
from datasets import Dataset
from sklearn.metrics import f1_score


def setfit(model_name: str, train: pd.DataFrame, test: pd.DataFrame, seed: int) -> dict:
    """SetFit at its paper's 20 iterations. The time covers loading, training and saving."""
    from setfit import SetFitModel, Trainer, TrainingArguments

    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        model = SetFitModel.from_pretrained(model_name)
        args = TrainingArguments(output_dir=folder, num_iterations=20, seed=seed, report_to="none")
        trainer = Trainer(model=model, args=args, train_dataset=Dataset.from_pandas(train, preserve_index=False))
        # SetFit 1.2 sets its batch size after the Trainer has noted 8, which sentence-transformers 6.4 then uses.
        trainer.st_trainer._train_batch_size = args.embedding_batch_size
        trainer.train()
        model.save_pretrained(folder)
        seconds = time.perf_counter() - start
    steps = math.ceil(len(trainer.st_trainer.train_dataset) / args.embedding_batch_size)
    assert trainer.st_trainer.state.global_step == steps, "SetFit did not train at its own batch size"
    predictions = np.array(model.predict(list(test.text)))
    macro_f1 = f1_score(test.label, predictions, average="macro")
    return {"accuracy": np.mean(predictions == test.label), "macro_f1": macro_f1, "seconds": seconds}


def tokenized(frame: pd.DataFrame, tokenizer: transformers.PreTrainedTokenizerBase, classes: list) -> Dataset:
    texts = [list(frame[column]) for column in ("text", "pair") if column in frame]
    labels = [classes.index(label) for label in frame.label]
    return Dataset.from_dict({**tokenizer(*texts, truncation=True, max_length=512), "labels": labels})


def stock_trainer(model_name: str, train: pd.DataFrame, test: pd.DataFrame, learning_rate: float, seed: int) -> dict:
    """Trainer with length grouping, dynamic padding and fused AdamW. The time covers loading, training and saving."""
    classes = sorted(set(train.label))
    transformers.set_seed(seed)
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        tokenizer = transformers.AutoTokenizer.from_pretrained(model_name)
        model = transformers.AutoModelForSequenceClassification.from_pretrained(model_name, num_labels=len(classes))
        args = transformers.TrainingArguments(
            folder,
            learning_rate=learning_rate,
            num_train_epochs=3,
            seed=seed,
            warmup_steps=0.06,
            per_device_train_batch_size=32,
            train_sampling_strategy="group_by_length",
            save_strategy="no",
            disable_tqdm=True,
        )
        rows = tokenized(train, tokenizer, classes)
        trainer = transformers.Trainer(model, args, train_dataset=rows, processing_class=tokenizer)
        trainer.train()
        trainer.save_model()
        seconds = time.perf_counter() - start
        result = trainer.predict(tokenized(test, tokenizer, classes))
    return {"accuracy": np.mean(result.predictions.argmax(1) == result.label_ids), "seconds": seconds}
