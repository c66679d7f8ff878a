"""Each stated limit, at its size and at a tenth of it: whole commands, with a tiny model and under a memory cap."""

from common import Results, arguments, made_up, scratch, tiny_model, whole_process

MEMORY_CAP = 5 * 2**30


def command(*words):
    return whole_process("-m", "scl_finetune", *words, memory_cap=MEMORY_CAP)


if __name__ == "__main__":
    options = arguments(__doc__).parse_args()
    results, data, model, run = Results(options.results, "limits"), options.data, tiny_model(), scratch()

    def train(rows, *words, steps=1, folder=None):
        return command(
            "--train", rows, "--model", model, "--output-dir", folder or scratch(), "--max-steps", steps, *words
        )

    cases = {
        "training rows": (1_000_000, lambda size: train(made_up(data, size))),
        "rows to predict": (
            1_000_000,
            lambda size: command("predict", run, made_up(data, size), "--output", f"{scratch()}/out.csv"),
        ),
        "classes": (10_000, lambda size: train(made_up(data, 10 * size, classes=size), steps=20)),
        "characters in a cell": (1_000_000, lambda size: train(made_up(data, 60, 2, characters=size))),
        "queue": (
            65_536,
            lambda size: train(
                made_up(data, 72_000),
                "--negatives",
                "moco",
                "--queue-size",
                size,
                "--batch-size",
                256,
                steps=size // 256 + 2,
            ),
        ),
        "contrastive batch": (4096, lambda size: train(made_up(data, 10_000), "--batch-size", size, steps=2)),
    }
    baseline = train(made_up(data, 500), folder=run)
    results.measure(baseline.copy, what="baseline", size=500)
    for what, (limit, case) in cases.items():
        for size in (round(limit / 10), limit):
            results.measure(case, size, what=what, size=size)
    print(results.frame().to_string())
