"""Every interface as a whole process beside its peer, from start-up to the saved result."""

import statistics
import time
from functools import cache
from pathlib import Path

import torch
import transformers
from common import MINILM, Results, arguments, load, made_up, scratch, tiny_model, whole_process

from scl_finetune import Predictor, export, finetune

GPU = torch.cuda.is_available()
ONE_JOB = Path(__file__).with_name("one_job.py")
OURS = ["command", "finetune", "estimator", "scl_trainer"]
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"


def saved(table):
    table.to_csv(path := f"{scratch()}/rows.csv", index=False)
    return path


def seconds(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def stock_shaped(data):
    """A classifier as Trainer would save it, with no averaging layer to slow `pipeline`."""
    return finetune(
        train=load(data, "banking77", "train"),
        pooling="cls",
        max_steps=150,
        dropout=True,
        output_dir=scratch(),
        report=False,
    ).path


def best_batch(run, texts):
    classify = transformers.pipeline("text-classification", str(run))
    sizes, some = ((32, 64, 128, 256, 512), texts[:1024]) if GPU else ((4, 8, 16, 32, 64), texts[:384])
    return min(sizes, key=lambda size: seconds(lambda: classify(some, batch_size=size, truncation=True)))


def deployed(run, test, kind):
    """In a running process: a batch of short texts, and the median of single ones."""
    texts = list(test.text)
    if kind == "pipeline":
        classify, size = transformers.pipeline("text-classification", str(run)), best_batch(run, texts)

        def label(some):
            return [result["label"] for result in classify(some, batch_size=size)]
    else:
        predictor = Predictor(run if kind == "torch" else export(run, f"{scratch()}/onnx", int8=kind == "int8")["path"])

        def label(some):
            return list(predictor.predict(some).prediction)

    single = statistics.median(seconds(lambda text=text: label([text])) for text in texts[:100])
    labels = []
    total = seconds(lambda: labels.extend(label(texts)))
    return {"seconds": total, "single_ms": 1000 * single, "accuracy": (test.label == labels).mean()}


if __name__ == "__main__":
    options = arguments(__doc__, "train", "predict", "more", "deploy").parse_args()
    results, data, tiny = Results(options.results, "interfaces"), options.data, tiny_model()

    def race(case, names, model, file, number=0):
        """`model`, `file` and `number` are functions, so that a finished case costs nothing."""
        model, file, number = cache(model), cache(file), cache(number) if number else int
        for name in names:
            results.measure(
                lambda name=name: whole_process(ONE_JOB, name, model(), file(), scratch(), number()),
                case=case,
                interface=name,
            )

    def rows(task, count, split="train"):
        return lambda: saved(load(data, task, split).sample(count, random_state=0))

    if "train" in options.parts:
        pair = ["stock_trainer", "command", "scl_trainer"]
        race(
            "16 rows, own recipe",
            ["setfit", *OURS[:3]],
            lambda: MINILM,
            lambda: saved(load(data, "cr", "train").groupby("label").head(8)),
        )
        race("short texts, 100 steps", ["stock_trainer", *OURS], lambda: MINILM, rows("cola", 8000), lambda: 100)
        race("pairs, 20 steps", pair, lambda: MINILM, rows("qnli", 4000), lambda: 20)
        race("long documents, 8 steps", pair, lambda: MINILM, rows("bbc_news", 1400), lambda: 8)
        race("Chinese, 10 steps", pair[:2], lambda: MULTILINGUAL, rows("waimai_10k", 4000), lambda: 10)
        race("5,000 classes, tiny model", pair, lambda: tiny, lambda: made_up(data, 100_000, 5000), lambda: 100)
        race("a million rows, tiny model", pair[:2], lambda: tiny, lambda: made_up(data, 1_000_000), lambda: 100)
    run = cache(lambda: stock_shaped(data))
    using = ["pipeline", "predict"]
    if "predict" in options.parts:
        short = load(data, "banking77", "train")[:10_000]
        race(
            "predict 10,000 short texts", using, run, lambda: saved(short), lambda: best_batch(run(), list(short.text))
        )
    if "more" in options.parts:
        race("predict one text", using, run, rows("cr", 1), lambda: 1)
        race("predict 400 long documents", using, run, rows("bbc_news", 400), lambda: 4)
        race(
            "embed 10,000 sentences",
            ["sentence_transformers", "embed"],
            lambda: MINILM,
            rows("clinc150", 10_000),
            lambda: 64,
        )
    for kind in ["pipeline", "torch", *["onnx", "int8"] * (not GPU)] if "deploy" in options.parts else []:
        results.measure(
            lambda kind=kind: deployed(run(), load(data, "banking77", "test"), kind),
            case="3,080 texts, loaded",
            interface=kind,
        )
    print(results.frame().round(3).to_string())
