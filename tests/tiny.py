"""Tiny random models of every family, and a tokenizer for the demo's words."""

import re
import string
from functools import cache
from pathlib import Path

import pandas as pd
import torch
import transformers
from datasets import Dataset
from safetensors.torch import load_file

from scl_finetune import SCLTrainer, SCLTrainingArguments
from scl_finetune.data.tasks import DEMO

ROOT = Path(__file__).parent.parent
PACKED = ["bert", "roberta", "xlm-roberta", "distilbert", "mpnet", "electra", "modernbert"]
PADDED = ["deberta-v2", "gpt2", "qwen3"]
EXTRA = {
    "distilbert": {"hidden_dim": 48},
    "electra": {"embedding_size": 16},
    "modernbert": {
        "local_attention": 8,
        "global_attn_every_n_layers": 2,
        "classifier_pooling": "mean",
        "cls_token_id": 0,
        "sep_token_id": 2,
    },
    "deberta-v2": {"pooler_hidden_size": 32},
    "qwen3": {"num_key_value_heads": 2, "head_dim": 8},
}


def demo(classes=8, rows=40):
    table = pd.read_csv(DEMO)
    return (
        table[table.label.isin(sorted(set(table.label))[:classes])].groupby("label").head(rows).reset_index(drop=True)
    )


@cache
def _vocabulary():
    words = sorted(set(re.findall(r"\w+", " ".join(demo().text).lower())))
    letters = [prefix + letter for letter in string.printable.strip() for prefix in ("", "##")]
    # Padding is 1, as RoBERTa and MPNet assume.
    tokens = dict.fromkeys(["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]", *letters, *words])
    return {token: number for number, token in enumerate(tokens)}


def weights(saved):
    """Of a run, or of a folder."""
    return load_file(Path(getattr(saved, "path", saved), "model.safetensors"))


def tokenizer(family="bert"):
    names = ["input_ids", *["token_type_ids"] * (family in ("bert", "electra", "deberta-v2")), "attention_mask"]
    return transformers.BertTokenizer(vocab=_vocabulary(), model_input_names=names)


def model(family="bert", labels=8, dropout=0.0, attention=None, **settings):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
    common = {
        "vocab_size": len(_vocabulary()),
        "max_position_embeddings": 130,
        "initializer_range": 0.1,
        "num_labels": labels,
    }
    special = {"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(family, **sizes | common | special | EXTRA.get(family, {}) | settings)
    for name in config.to_dict():
        if name.endswith(("dropout", "dropout_prob", "pdrop")) and getattr(config, name):
            setattr(config, name, dropout)
    torch.manual_seed(0)
    return transformers.AutoModelForSequenceClassification.from_config(config, attn_implementation=attention)


def save(folder, family="bert", **settings):
    model(family, dropout=0.1, **settings).base_model.save_pretrained(folder)
    tokenizer(family).save_pretrained(folder)
    return folder


def dataset(rows=16, classes=3, family="bert", roles=()):
    """Tokenised rows. `roles` adds the columns of positives and negatives, in place of labels."""
    texts = demo().text.tolist()
    columns = dict(tokenizer(family)(texts[:rows]))
    for at, role in enumerate(roles, 1):
        columns |= {
            f"{role}_{name}": values for name, values in tokenizer(family)(texts[at * rows : (at + 1) * rows]).items()
        }
    return Dataset.from_dict(columns if roles else columns | {"label": [at % classes for at in range(rows)]})


def trainer(folder, classifier, rows, kind=SCLTrainer, extra=None, **settings):
    defaults = {
        "use_cpu": True,
        "disable_tqdm": True,
        "save_strategy": "no",
        "learning_rate": 1e-3,
        "report_to": "none",
    }
    arguments = SCLTrainingArguments if issubclass(kind, SCLTrainer) else transformers.TrainingArguments
    return kind(
        classifier,
        arguments(str(folder), **defaults | settings),
        train_dataset=rows,
        processing_class=tokenizer(),
        **extra or {},
    )


def gradients(module):
    return {name: parameter.grad.clone() for name, parameter in module.named_parameters() if parameter.grad is not None}


def step_gradients(folder, classifier, rows, kind=SCLTrainer, **settings):
    """The gradients of each optimiser step, over the rows in their order, with the weights held still."""
    seen = []

    class Watch(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            seen.append(gradients(classifier))

    still = {"learning_rate": 0.0, "max_grad_norm": 0, "num_train_epochs": 1, "train_sampling_strategy": "sequential"}
    trainer(folder, classifier, rows, kind, {"callbacks": [Watch()]}, **still | settings).train()
    return seen


def assert_same(actual, expected, tolerance=2e-5):
    assert expected
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance * 10)
