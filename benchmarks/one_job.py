"""One job through one interface, as a process of its own for interfaces.py to time: one_job.py NAME MODEL FILE OUT N"""

import sys


def rows(file):
    import pandas as pd

    return pd.read_csv(file, keep_default_na=False)


def same_work(steps):
    """The stock Trainer's steps and dropout; or, with no steps, our own recipe."""
    return {"max_steps": steps, "dropout": True} if steps else {}


def command(model, file, out, steps):
    from scl_finetune.cli import script

    same_work_flags = ["--max-steps", str(steps), "--dropout"] if steps else []
    script(["--model", model, "--train", file, "--output-dir", out, *same_work_flags])


def finetune(model, file, out, steps):
    import scl_finetune

    scl_finetune.finetune(model=model, train=file, output_dir=out, **same_work(steps))


def estimator(model, file, out, steps):
    from scl_finetune import SCLClassifier

    table = rows(file)
    SCLClassifier(model, **same_work(steps)).fit(table.drop(columns="label"), table.label).save(out)


def notebook(trainer, model, file, out, steps):
    """What a notebook does: tokenise, hold out, train, evaluate and save."""
    import datasets
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    table = rows(file)
    table["label"], classes = table.label.factorize()

    def encode(batch):
        return tokenizer(*(batch[name] for name in ("text", "pair") if name in batch), truncation=True, max_length=256)

    held_out = min(len(table) // 5, max(300, len(table) // 20), 5000)
    splits = datasets.Dataset.from_pandas(table).map(encode, batched=True).train_test_split(held_out, seed=0)
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(model, num_labels=len(classes))
    args = transformers.TrainingArguments(out, per_device_train_batch_size=32, max_steps=steps, save_strategy="no")
    job = trainer(
        classifier, args, train_dataset=splits["train"], eval_dataset=splits["test"], processing_class=tokenizer
    )
    job.train()
    job.evaluate()
    job.save_model()


def stock_trainer(*job):
    from transformers import Trainer

    notebook(Trainer, *job)


def scl_trainer(*job):
    from scl_finetune import SCLTrainer

    notebook(SCLTrainer, *job)


def setfit(model, file, out, _):
    import peers

    peers.setfit(model, rows(file), rows(file)[:1], 0)


def pipeline(run, file, out, batch_size):
    import pandas as pd
    import transformers

    table = rows(file)
    inputs = (
        table.rename(columns={"pair": "text_pair"}).filter(like="text").to_dict("records")
        if "pair" in table
        else list(table.text)
    )
    results = transformers.pipeline("text-classification", run)(inputs, batch_size=batch_size, truncation=True)
    table.join(pd.DataFrame(results).add_prefix("predicted_")).to_csv(f"{out}/out.csv")


def predict(run, file, out, _):
    from scl_finetune.cli import script

    script(["predict", run, file, "--output", f"{out}/out.csv"])


def sentence_transformers(model, file, out, batch_size):
    import numpy as np
    from sentence_transformers import SentenceTransformer

    np.save(f"{out}/out.npy", SentenceTransformer(model).encode(list(rows(file).text), batch_size=batch_size))


def embed(model, file, out, _):
    from scl_finetune.cli import script

    script(["embed", model, file, "--output", f"{out}/out.npy"])


if __name__ == "__main__":
    name, *job, number = sys.argv[1:]
    globals()[name](*job, int(number))
