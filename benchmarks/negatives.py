"""MoCo's comparison, for text: score against the number of negatives. And the gradient cache's memory."""

from common import BERT, RESULTS, Results, arguments, in_fresh_process, peak_megabytes, scratch
from matplotlib import pyplot

from scl_finetune import finetune

SETTINGS = [
    *({"negatives": "batch", "batch_size": size} for size in (8, 32)),
    *({"negatives": kind, "batch_size": 8, "queue_size": size} for kind in ("bank", "moco") for size in (64, 1024)),
    {"negatives": "moco", "batch_size": 8, "queue_size": 1024, "momentum": 0.9},
]


def train(data, options):
    """Scored on a tenth of the training rows, since the defaults are picked from this."""
    source = {"train": data / "banking77" / "train.parquet", "validation_share": 0.1, "best_metric": "last"}
    run = finetune(output_dir=scratch(), report=False, max_steps=300, dropout=True, **source, **options)
    return {
        "accuracy": run.metrics["validation"]["accuracy"],
        "seconds": run.metrics["train"]["seconds"],
        "megabytes": peak_megabytes(),
    }


def memory(data, batch_size, steps):
    source = {"train": data / "sst2" / "train.parquet", "validation_share": 0.001, "model": BERT, "head": "random"}
    finetune(output_dir=scratch(), report=False, batch_size=batch_size, max_steps=steps, **source)
    return {"megabytes": peak_megabytes()}


def plot(table, path):
    figure, axes = pyplot.subplots(figsize=(6, 3.4), layout="constrained")
    for name, rows in table.groupby("source", sort=False):
        means = rows.groupby("candidates").accuracy.mean()
        line = axes.plot(means.index, 100 * means, marker="o", label=name)[0]
        axes.scatter(rows.candidates, 100 * rows.accuracy, s=10, alpha=0.5, color=line.get_color())
    axes.set(xscale="log", xlabel="candidates for each anchor", ylabel="validation accuracy (%)")
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    options = arguments(__doc__, "score", "memory").parse_args()
    if "memory" in options.parts:
        for size, steps in [(32, 10), (1024, 2)]:
            Results(options.results, "gradient_cache").measure(
                in_fresh_process, memory, options.data, size, steps, batch=size
            )
    if "score" in options.parts:
        results = Results(options.results, "negatives")
        for seed in range(2):
            for settings in SETTINGS:
                source = settings["negatives"] + f", m = {settings.get('momentum', 0.99)}" * (
                    settings["negatives"] == "moco"
                )
                key = {
                    "source": source,
                    "candidates": settings["batch_size"] + settings.get("queue_size", 0),
                    "seed": seed,
                }
                momentum = {"momentum": 0.99} if settings["negatives"] == "moco" else {}
                results.measure(in_fresh_process, train, options.data, momentum | settings | {"seed": seed}, **key)
        print(
            results.frame()
            .drop(columns="seed")
            .groupby(["source", "candidates"], sort=False)
            .mean()
            .round(3)
            .to_string()
        )
        plot(
            results.frame(),
            (RESULTS.parents[1] / "docs" if options.results == RESULTS else options.results) / "negatives.png",
        )
