"""A corpus and the user's options become a job: a model that is ready to train, its rows, and every option settled."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from accelerate import PartialState
from pydantic import PositiveInt
from transformers import set_seed

from ..config import convert
from ..data.corpus import Corpus
from ..data.tokenize import Tokens, tokenize
from ..errors import SCLError
from ..manifest import Manifest
from ..model.devices import pick_device, pick_precision, process_count
from ..model.families import family_of
from ..model.load import Checkpoint, add_lora, default_length, length_limit
from ..model.surgery import last_linear, pool_in_model, remove_averaging, silence_dropout, straighten_head
from ..options import Options, complete, flag
from . import recipe
from .augment import make_edit
from .head import affordable_rows, centre_head, centre_sample, head_inputs, separation, set_head
from .label_examples import borne_out, description_examples, name_examples
from .objective import class_weights
from .rows import Rows
from .views import differ_by_dropout

CENTRE_ROWS = 512


@dataclass
class Job:
    options: Options
    corpus: Corpus
    model: Any
    tokenizer: Any
    manifest: Manifest
    source: Path  # where the base model lies on this machine
    rows: Rows  # the corpus's training rows, then any label examples
    separation: float = 1.0  # of the classes before training; measured where a final head may lean

    def class_shares(self) -> np.ndarray:
        """The priors that the loss sees: each class's share of the rows, times its weight."""
        sizes, labels = self.corpus.sizes, self.corpus.train.labels
        weights = class_weights(sizes, len(labels), self.options.class_weights, labels.ndim > 1)
        return sizes / len(labels) * (1 if weights is None else weights.numpy())


def settled(given: dict[str, Any]) -> Options:
    options = Options(**given)
    complete(options)
    if options.public and not options.push_to_hub:
        raise SCLError("--public has an effect only with --push-to-hub. Add that, or leave it out.")
    if options.label_descriptions is not None and given.get("label_examples") is False:
        raise SCLError("--label-descriptions are label examples, which are switched off. Leave out one of the two.")
    options.device = pick_device(options.device)  # type: ignore[assignment]
    options.precision = pick_precision(options.precision, options.device)  # type: ignore[assignment]
    return options


def _shape(corpus: Corpus, model: Any, own_pooling: Any) -> recipe.Shape:
    return recipe.Shape(
        rows=len(corpus.train),
        class_sizes=corpus.sizes if corpus.classes else np.array([]),
        validation_rows=len(corpus.splits.get("validation", [])),
        pairs=bool(corpus.columns.pair),
        multi_label=bool(corpus.classes and corpus.classes.multi_label),
        own_pooling=own_pooling,
        can_average=family_of(model) is not None,
        width=model.config.hidden_size,
        depth=model.config.num_hidden_layers,
        vocabulary=model.config.vocab_size,
    )


def _checked_length(name: str, length: int, model: Any, tokenizer: Any, pairs: bool) -> int:
    least, most = tokenizer.num_special_tokens_to_add(pairs) + 1 + pairs, length_limit(model, tokenizer)
    if not least <= length <= most:
        raise SCLError(f"{flag(name)} must be from {least} to {most} for this model, not {length}.")
    return length


def _rows(corpus: Corpus, tokenizer: Any, max_length: int) -> Rows:
    texts = corpus.train.texts
    if corpus.classes:
        return Rows(tokenize(tokenizer, texts, max_length), corpus.train.labels)
    return Rows(Tokens.join([tokenize(tokenizer, texts[role], max_length) for role in texts]), None, len(texts.columns))


def _start_from_rows(job: Job) -> None:
    """Measure the separation, add the label examples that fit, and put the head at the class centres."""
    options, classes, pooling = job.options, job.corpus.classes, job.manifest.pooling
    assert classes is not None
    groups = {}
    if options.label_examples and not job.corpus.columns.pair:
        described = description_examples(options.label_descriptions, classes, options.encoding)
        groups = {
            kind: examples
            for kind, examples in [("names", name_examples(classes, job.tokenizer)), ("descriptions", described)]
            if examples
        }
    elif options.label_descriptions is not None:
        raise SCLError(
            "--label-descriptions serve as examples of single texts: not with pairs, or with --recipe paper."
        )
    few = len(job.corpus.train) <= recipe.FEW_ROWS and not classes.multi_label
    if not (options.head == "centres" or groups or (few and options.scl_lambda == 1)):
        return
    budget = affordable_rows(CENTRE_ROWS, job.rows.tokens)
    sample = centre_sample(job.corpus.train.labels, len(classes), options.seed, budget)
    embeddings, inputs = head_inputs(job.model, job.rows.tokens, pooling, sample)
    sampled = targets = job.corpus.train.labels[sample]
    if few:
        job.separation = separation(embeddings, sampled)
    for kind, examples in groups.items():
        numbers, texts = np.array([number for number, _ in examples]), pd.Series([text for _, text in examples])
        vectors, own_inputs = head_inputs(job.model, tokenize(job.tokenizer, texts, job.manifest.max_length), pooling)
        keep = borne_out(vectors, numbers, embeddings, sampled)
        kept, offered = len(set(numbers[keep])), len(set(numbers))
        job.corpus.notes.append(f"label {kind}: those of {kept:,} of {offered:,} classes fit the rows, and train too")
        if keep.any():
            labels = np.eye(len(classes), dtype=np.uint8)[numbers[keep]] if classes.multi_label else numbers[keep]
            tokens = Tokens.join([job.rows.tokens, tokenize(job.tokenizer, texts[keep], job.manifest.max_length)])
            job.rows = Rows(tokens, np.concatenate([job.rows.labels, labels]))
            inputs, targets = torch.cat([inputs, own_inputs[keep]]), np.concatenate([targets, labels])
    if options.head == "centres":
        set_head(job.model, *centre_head(inputs, targets, len(classes), job.class_shares()))


def prepare(corpus: Corpus, given: dict[str, Any]) -> Job:
    options, classes = settled(given), corpus.classes
    set_seed(options.seed)
    checkpoint = Checkpoint(options.model, options.trust_remote_code)
    tokenizer = checkpoint.tokenizer()
    model = checkpoint.new_classifier(
        classes.names if classes else ["0", "1"], bool(classes and classes.multi_label), tokenizer.pad_token_id
    )
    shape = _shape(corpus, model, "mean" if remove_averaging(model) else checkpoint.own_pooling())
    chosen = recipe.for_model(shape, options) | {"max_length": default_length(checkpoint, model, tokenizer)}
    options = settled(chosen | given)

    pairs = bool(classes and corpus.columns.pair)
    tokenizer.model_max_length = max_length = _checked_length(
        "max_length", options.max_length or 0, model, tokenizer, pairs
    )
    crop = _checked_length("crop", min(options.crop or max_length, max_length), model, tokenizer, pairs)
    tokenizer.padding_side = "right"
    pooling = pool_in_model(model, options.pooling) if classes else options.pooling
    if classes and options.head == "centres":
        straighten_head(model)
    model.get_input_embeddings().requires_grad_(not options.freeze_embeddings)
    model.to(PartialState(cpu=options.device == "cpu").device if process_count() > 1 else options.device)
    columns = replace(corpus.columns, group=None, negative=None, pair=corpus.columns.pair if pairs else None)
    job = Job(
        options,
        corpus,
        model,
        tokenizer,
        Manifest(classes, columns, pooling, max_length),
        checkpoint.folder,
        _rows(corpus, tokenizer, crop),
    )
    if classes:
        _start_from_rows(job)
    make_edit(options.augment, tokenizer)  # a wrong --augment fails here, before the run folder is claimed
    if differ_by_dropout(options, job.rows.texts_a_row) and not options.dropout:
        raise SCLError("With --no-dropout the views would be equal. Leave it out, or add --augment delete.")
    shape = replace(shape, rows=len(job.rows), head_scale=last_linear(model).weight.square().mean().sqrt().item())
    if options.lora_rank:
        job.model = add_lora(model, options.lora_rank)

    accumulation = convert(
        "gradient_accumulation_steps", (options.set or {}).get("gradient_accumulation_steps", 1), PositiveInt
    )
    chosen |= recipe.for_schedule(shape, options, given, accumulation * process_count())
    job.options = settled(chosen | given)
    if not job.options.dropout:
        silence_dropout(model)
    return job
