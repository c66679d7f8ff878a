"""Training steps of SCLTrainer beside the stock Trainer, with and without length grouping, on the same rows.

Each contender runs in a fresh process, one after another, so that peak memory is its own.
"""

import time

import numpy as np
import torch
import transformers
from common import BERT, MINILM, Results, arguments, in_fresh_process, load, peak_megabytes, scratch
from peers import tokenized

from scl_finetune import SCLTrainer, SCLTrainingArguments
from scl_finetune.model import kernels
from scl_finetune.model.features import features

WARM_UP = 2
# Trainer's length grouping sorts this many batches at a time.
GROUPED_BATCHES = 50
# model, task, batch size, timed steps
CASES = [
    *((model, task, 32, steps) for model, steps in [(MINILM, 25), (BERT, 8)] for task in ("sst2", "banking77")),
    *((model, "sst2", batch, steps) for model, steps in [(MINILM, 25), (BERT, 8)] for batch in (16, 8)),
    *((MINILM, task, batch, 6) for task, batch in [("mrpc", 32), ("rte", 32), ("bbc_news", 8)]),
]
# A GPU's steps are short, so it takes the whole group several times, and the first pass is the warm-up.
GPU_PASSES = 3
GPU_CASES = [
    *((model, task, 32, GROUPED_BATCHES) for model in (MINILM, BERT) for task in ("sst2", "banking77")),
    *((BERT, task, batch, GROUPED_BATCHES) for task, batch in [("sst2", 256), ("rte", 32), ("bbc_news", 16)]),
]


class Clock(transformers.TrainerCallback):
    def __init__(self, warm_up=WARM_UP):
        self.warm_up, self.times = warm_up, []

    def on_step_end(self, args, state, control, **_):
        if state.global_step in (self.warm_up, state.max_steps):
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            self.times.append(time.perf_counter())

    def seconds(self):
        return self.times[-1] - self.times[0]


def rows_of(data, model_name, task, batch, steps, grouped):
    """Spread evenly over one group sorted by length, so that a few steps are padded as a long run's are.

    Length grouping takes whole batches of it. The others take single rows, or they would miss the longest texts.
    """
    tokenizer, frame = transformers.AutoTokenizer.from_pretrained(model_name), load(data, task, "train")
    classes = sorted(set(frame.label))
    rows = tokenized(frame.sample(GROUPED_BATCHES * batch, random_state=0), tokenizer, classes)
    units = np.argsort([-len(ids) for ids in rows["input_ids"]]).reshape(-1, batch if grouped else 1)
    count = steps if grouped else steps * batch
    timed = units[((np.arange(count) + 0.5) * len(units) / count).astype(int)].ravel()
    order = timed if grouped else np.random.default_rng(0).permutation(timed)
    return tokenizer, rows.select([*range(WARM_UP * batch), *order]), len(classes)


def multiply_rate(width, device, dtype):
    """The best rate, in operations a second, of a large product by any route that torch has."""
    tokens = 2048 if device == "cpu" else 2**17
    left, right = (torch.randn(rows, width, device=device, dtype=dtype) for rows in (tokens, 4 * width))
    times = []
    for route in [torch.nn.functional.linear, *[kernels._times_transposed] * (device == "cpu")] * 10:
        start = time.perf_counter()
        route(left, right)[0, 0].item()
        times.append(time.perf_counter() - start)
    return 2 * left.numel() * len(right) / min(times)


def check_packing(model, tokenizer, rows, precision):
    """On this device and in this precision, packing must be about as near to float32 as padding is."""
    batch = tokenizer.pad(rows.remove_columns("labels")[:8], return_tensors="pt").to(model.device)

    def gradients(packing, half):
        model.eval().zero_grad()
        with torch.autocast(model.device.type, torch.float16 if precision == "fp16" else torch.bfloat16, half):
            embedding, logits = features(model, dict(batch), packing=packing)
        (embedding.sin().sum() + logits.sin().sum()).backward()
        return torch.cat([parameter.grad.flatten() for parameter in model.parameters()]).double()

    exact = gradients(packing=False, half=False)
    packed, padded = (
        (gradients(packing, precision != "fp32") - exact).norm() / exact.norm() for packing in (True, False)
    )
    if not packed < 2 * padded + 1e-4:
        raise SystemExit(f"Packed gradients are off by {packed:.1e}, and padded ones by {padded:.1e}.")
    return packed.item()


def train(data, model_name, task, batch, steps, contender, precision):
    tokenizer, rows, classes = rows_of(data, model_name, task, batch, steps, contender == "grouped")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        model_name, num_labels=classes, use_kernels=False
    )
    device, passes, warm_up = "cpu", 1, WARM_UP
    if torch.cuda.is_available():
        device, passes, warm_up = "cuda", GPU_PASSES, steps
    if contender == "check":
        return {"gradient_error_ppm": 1e6 * check_packing(model.to(device), tokenizer, rows, precision)}
    if contender == "ours on MKL":
        kernels.onednn_is_faster = lambda: False
    ours = contender.startswith("ours")
    timed = rows.select(range(WARM_UP * batch, len(rows)))
    if device == "cuda":
        rows = timed
        # The stock Trainer at its best: by default it waits for cuDNN to plan each new shape.
        torch.backends.cuda.enable_cudnn_sdp(ours)
    args = (SCLTrainingArguments if ours else transformers.TrainingArguments)(
        scratch(),
        per_device_train_batch_size=batch,
        num_train_epochs=passes,
        train_sampling_strategy="sequential",
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=device == "cpu",
        **({} if precision == "fp32" else {precision: True}),
        **({"cuda_graphs": False} if contender == "ours without graphs" else {}),
    )
    clock, kind = Clock(warm_up), SCLTrainer if ours else transformers.Trainer
    result = kind(model, args, train_dataset=rows, processing_class=tokenizer, callbacks=[clock]).train()
    figures = {
        "step_seconds": clock.seconds() / (result.global_step - warm_up),
        "all_seconds": result.metrics["train_runtime"],
        "megabytes": peak_megabytes(),
    }
    if contender == "ours":
        weights = sum(weight.numel() for weight in model.base_model.encoder.parameters() if weight.ndim == 2)
        tokens = sum(map(len, timed["input_ids"])) / steps
        dtype = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[precision]
        figures["limit_seconds"] = 6 * weights * tokens / multiply_rate(model.config.hidden_size, device, dtype)
    return figures


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("--precision", choices=["fp32", "bf16", "fp16"], default="fp32")
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    results, gpu = Results(options.results, f"training_speed_{options.precision}"), torch.cuda.is_available()
    for model_name in (MINILM, BERT):
        print(model_name, in_fresh_process(train, options.data, model_name, "sst2", 8, 1, "check", options.precision))
    for model_name, task, batch, steps in GPU_CASES if gpu else CASES:
        contenders = [
            "stock",
            "ours",
            "grouped",
            *["ours without graphs"] * (gpu and (task, batch) == ("sst2", 32)),
            *["ours on MKL"] * (batch == 32 and not gpu and kernels.onednn_is_faster()),
        ]
        for number in range(options.rounds):
            for contender in contenders:
                work = options.data, model_name, task, batch, steps, contender, options.precision
                results.measure(
                    in_fresh_process,
                    train,
                    *work,
                    model=model_name,
                    task=task,
                    batch=batch,
                    round=number,
                    contender=contender,
                )
    table = results.frame().groupby(["model", "task", "batch", "contender"], sort=False).median().unstack()
    ratios = table.step_seconds.rdiv(table.step_seconds.stock, axis=0).drop(columns="stock")
    ratios["stock seconds"] = table.step_seconds.stock
    ratios["share of limit"] = table.limit_seconds.ours / table.step_seconds.ours
    ratios["share of memory"] = table.megabytes.ours / table.megabytes.stock
    print(ratios.round(2).to_string())
