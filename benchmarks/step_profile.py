"""Where a training step of SCLTrainer goes, by kind of operator."""

import re

import pandas as pd
import torch
import transformers
from common import BERT, MINILM, arguments, scratch
from training_speed import WARM_UP, Clock, rows_of

from scl_finetune import SCLTrainer, SCLTrainingArguments

KINDS = {
    "matrix products of the weights": r"aten::(add)?mm_?$|_linear_pointwise",
    "AdamW and clipping": r"adamw|aten::dot",
    "attention": r"bmm|softmax|scaled_dot_product",
    "GELU and LayerNorm": r"gelu|layer_norm",
    "dropout, sums and copies": r"aten::",
    "Python and autograd": r"",
}


class Profiled(Clock):
    def __init__(self):
        super().__init__()
        self.profiler = torch.profiler.profile()

    def on_step_end(self, args, state, control, **_):
        if state.global_step == WARM_UP:
            self.profiler.start()
        super().on_step_end(args, state, control)
        if state.global_step == state.max_steps:
            self.profiler.stop()


def profile(data, model_name, steps):
    """Each kind's share of the step, in per cent."""
    tokenizer, rows, classes = rows_of(data, model_name, "sst2", 32, steps, grouped=False)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(model_name, num_labels=classes)
    args = SCLTrainingArguments(scratch(), per_device_train_batch_size=32, num_train_epochs=1, save_strategy="no")
    clock = Profiled()
    SCLTrainer(model, args, train_dataset=rows, processing_class=tokenizer, callbacks=[clock]).train()
    own = pd.Series({event.key: event.self_cpu_time_total / 1e6 for event in clock.profiler.key_averages()})
    own["outside any operator"] = clock.seconds() - own.sum()
    kinds = own.groupby(lambda name: next(kind for kind, pattern in KINDS.items() if re.search(pattern, name)))
    return 100 * kinds.sum()[list(KINDS)] / own.sum()


if __name__ == "__main__":
    data = arguments(__doc__).parse_args().data
    print(pd.DataFrame({name: profile(data, name, steps) for name, steps in [(MINILM, 25), (BERT, 6)]}).round())
