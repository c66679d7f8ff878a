"""SCLTrainer as a drop-in for Trainer."""

import math
from pathlib import Path

import numpy as np
import peft
import pytest
import tiny
import torch
import transformers
from safetensors.torch import save_file

from scl_finetune import SCLError, SCLTrainer, SCLTrainingArguments, supcon_loss
from scl_finetune.training.monitor import Monitor


def accuracy(prediction):
    return {"accuracy": np.mean(prediction.predictions.argmax(1) == prediction.label_ids)}


def collated(rows):
    return transformers.DataCollatorWithPadding(tiny.tokenizer())(list(rows))


@pytest.mark.parametrize("family", tiny.PACKED + tiny.PADDED)
def test_gradients_are_those_of_the_formula(family):
    rows, model = tiny.dataset(8, family=family), tiny.model(family, 3)
    batch = collated(rows)
    if "token_type_ids" not in rows.column_names:
        batch.pop("token_type_ids", None)
    output = model(**batch)
    hidden = model.base_model(**{name: values for name, values in batch.items() if name != "labels"})[0]
    embedding = hidden[range(8), batch["attention_mask"].sum(1) - 1] if hasattr(model, "score") else hidden[:, 0]
    (0.1 * output.loss + 0.9 * supcon_loss(embedding, batch["labels"], 0.3)).backward()
    tiny.assert_same(tiny.step_gradients("out", tiny.model(family, 3), rows), [tiny.gradients(model)])


@pytest.mark.parametrize("settings", [{}, {"label_smoothing_factor": 0.2}, {"activation_checkpointing": True}])
def test_lambda_zero_is_the_stock_trainer(settings):
    expected = tiny.step_gradients("out", tiny.model(), tiny.dataset(), transformers.Trainer, **settings)
    tiny.assert_same(tiny.step_gradients("out", tiny.model(), tiny.dataset(), scl_lambda=0, **settings), expected)


def test_clipped_updates_equal_the_stock_trainers():
    # Adam ignores the gradients' scale unless epsilon is large.
    settings = {
        "max_grad_norm": 0.05,
        "adam_epsilon": 1e-2,
        "learning_rate": 0.05,
        "weight_decay": 0.1,
        "train_sampling_strategy": "sequential",
    }
    stock = tiny.trainer("out", tiny.model(), tiny.dataset(), transformers.Trainer, **settings)
    ours = tiny.trainer("out", tiny.model(), tiny.dataset(), scl_lambda=0, **settings)
    assert ours.train().training_loss == pytest.approx(stock.train().training_loss, rel=1e-5)
    tiny.assert_same(ours.model.state_dict(), stock.model.state_dict())


@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_decay_to_start_and_the_embeddings_rate_follow_a_plain_loop(family):
    rows, expected, start = tiny.dataset(8, family=family), tiny.model(family), tiny.model(family).state_dict()
    for share in (1, 2 / 3, 1 / 3):  # the linear schedule
        expected.zero_grad()
        expected(**{name: each for name, each in collated(rows).items() if name != "token_type_ids"}).loss.backward()
        with torch.no_grad():
            for name, weight in expected.named_parameters():
                is_words = weight is expected.get_input_embeddings().weight
                weight -= share * (0.5 if is_words else 0.1) * weight.grad
                if name.startswith(expected.base_model_prefix) and not is_words:
                    weight -= share * 0.1 * 4 * (weight - start[name])
    plain = {"scl_lambda": 0, "optim": "sgd", "max_grad_norm": 0, "max_steps": 3, "learning_rate": 0.1}
    rows = rows.select_columns(["input_ids", "attention_mask", "label"])
    ours = tiny.trainer("out", tiny.model(family), rows, embedding_learning_rate=0.5, decay_to_start=4, **plain)
    ours.train()
    tiny.assert_same(ours.model.state_dict(), expected.state_dict())


@pytest.mark.parametrize(("factor", "accumulation"), [(0, 1), (0, 2), (7, 2)])
def test_the_shared_gradient_is_that_of_layers_whose_mean_input_is_scaled(factor, accumulation):
    rows, model, means = tiny.dataset(16), tiny.model(), {}

    def shifted(layer, inputs, _):
        shift = (factor - 1) * means.setdefault(layer, inputs[0].detach().flatten(0, -2).mean(0))
        return torch.nn.functional.linear(inputs[0] + shift, layer.weight, layer.bias - layer.weight.detach() @ shift)

    for layer in model.base_model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_hook(shifted)
    expected = []
    for step in np.arange(16).reshape(-1, accumulation, 8):
        model.zero_grad()
        for batch in step:
            (model(**collated(rows.select(batch))).loss / accumulation).backward()
        expected.append(tiny.gradients(model))
    settings = {"scl_lambda": 0, "packing": False, "gradient_accumulation_steps": accumulation}
    tiny.assert_same(tiny.step_gradients("out", tiny.model(), rows, shared_gradient=factor, **settings), expected)


def test_the_contrastive_term_alone_reaches_the_encoder():
    gradients = tiny.step_gradients("out", tiny.model(), tiny.dataset(8), scl_lambda=1)[0]
    assert gradients["bert.embeddings.word_embeddings.weight"].abs().max() > 1e-4
    assert not gradients["classifier.weight"].any()


def test_accumulation_is_the_mean_of_micro_batches_with_a_short_last_window():
    micro = tiny.step_gradients("out", tiny.model(), tiny.dataset(37))
    expected = [
        {name: sum(each[name] for each in window) / len(window) for name in micro[0]}
        for window in (micro[:3], micro[3:])
    ]
    tiny.assert_same(
        tiny.step_gradients("out", tiny.model(), tiny.dataset(37), gradient_accumulation_steps=3), expected
    )


def test_plain_arguments_log_both_terms_and_leave_the_model_as_it_was(caplog):
    model = tiny.model()
    before = (set(vars(model)), list(model.state_dict()), model.config._attn_implementation)
    args = transformers.TrainingArguments("out", logging_steps=2, use_cpu=True, bf16=True, save_strategy="no")
    trainer = SCLTrainer(model, args, train_dataset=tiny.dataset(), processing_class=tiny.tokenizer())
    trainer.train()
    entry = trainer.state.log_history[0]
    assert entry["loss"] == pytest.approx(0.1 * entry["ce_loss"] + 0.9 * entry["scl_loss"], rel=1e-5)
    assert (set(vars(model)), list(model.state_dict()), model.config._attn_implementation) == before
    assert not any(part._forward_hooks or part._forward_pre_hooks for part in model.modules())
    assert "packed path" in caplog.text


def test_predictions_equal_the_stock_trainers_and_hidden_labels_do_no_harm():
    rows = tiny.dataset(13)
    expected = tiny.trainer("out", tiny.model(), rows, transformers.Trainer).predict(rows).predictions
    trainer = tiny.trainer("out", tiny.model(), rows)
    for test in (rows, rows.remove_columns("label"), rows.map(lambda _: {"label": -1})):
        np.testing.assert_allclose(trainer.predict(test).predictions, expected, atol=1e-5)


def test_a_list_of_rows_and_a_stream_train():
    rows = tiny.dataset()
    for source in (list(rows), rows.to_iterable_dataset(), rows.with_format("torch")):
        assert math.isfinite(tiny.trainer("out", tiny.model(), source, max_steps=2).train().training_loss)


def test_many_classes_get_the_class_aware_sampler():
    trainer = tiny.trainer("out", tiny.model(labels=50), tiny.dataset(100, classes=50), max_steps=1)
    trainer.train()
    assert all(batch["labels"].bincount().max() == 2 for batch in trainer.get_train_dataloader())


def legacy_model():
    """With LayerNorm tensors named gamma and beta, as bert-base-uncased has them."""
    tiny.model(dropout=0.1).save_pretrained("legacy")
    weights = tiny.weights("legacy")
    renamed = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): weight.clone()
        for name, weight in weights.items()
    }
    Path("legacy/model.safetensors").unlink()
    save_file(renamed, "legacy/model.safetensors", {"format": "pt"})
    return transformers.AutoModelForSequenceClassification.from_pretrained("legacy")


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"negatives": "moco", "sampler": "class-aware", "decay_to_start": 100, "embedding_learning_rate": 1e-2},
        {"shared_gradient": 7},
        {"mode": "simcse", "negatives": "bank", "augment": "delete"},
    ],
)
@pytest.mark.parametrize("step", [2, 4, 7])
def test_resume_restores_every_tensor(settings, step):
    settings = settings | {"max_steps": 7, "save_strategy": "steps", "save_steps": 2}
    whole = tiny.trainer("out", legacy_model(), tiny.dataset(32), **settings)
    whole.train()
    resumed = tiny.trainer("again", legacy_model(), tiny.dataset(32), **settings)
    resumed.train(f"out/checkpoint-{step}")
    tiny.assert_same(resumed.model.state_dict(), whole.model.state_dict(), tolerance=0)
    assert not list(Path("out").rglob("training_args.bin"))


def test_an_incomplete_checkpoint_is_ignored():
    settings = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2}
    whole = tiny.trainer("out", tiny.model(), tiny.dataset(), **settings)
    whole.train()
    Path("out/checkpoint-4/trainer_state.json").write_text('{"global_st')
    Path("out/checkpoint-4/model.safetensors").write_text("cut")
    resumed = tiny.trainer("out", tiny.model(), tiny.dataset(), **settings)
    resumed.train(resume_from_checkpoint=True)
    tiny.assert_same(resumed.model.state_dict(), whole.model.state_dict(), tolerance=0)


def test_early_stopping_loads_the_best_model_whole():
    scores, weights = iter([0.5, 0.9, 0.1, 0.1, 0.1]), []

    def metric(_):
        weights.append({name: weight.clone() for name, weight in trainer.model.state_dict().items()})
        return {"score": next(scores)}

    extra = {
        "eval_dataset": tiny.dataset(),
        "compute_metrics": metric,
        "callbacks": [transformers.EarlyStoppingCallback(2)],
    }
    best = {
        "eval_strategy": "epoch",
        "save_strategy": "epoch",
        "load_best_model_at_end": True,
        "metric_for_best_model": "score",
    }
    trainer = tiny.trainer("out", legacy_model(), tiny.dataset(), extra=extra, num_train_epochs=9, **best)
    assert trainer.train().global_step == 8
    tiny.assert_same(trainer.model.state_dict(), weights[1], tolerance=0)


@pytest.mark.parametrize("steps", [2, 20])
def test_a_loss_that_is_not_finite_stops_the_run_and_saves_nothing(steps):
    model = tiny.model()
    model.bert.pooler.dense.bias.data[0] = math.nan
    with pytest.raises(SCLError, match="not finite from step 1"):
        tiny.trainer("out", model, tiny.dataset(), max_steps=steps, save_strategy="steps", save_steps=10).train()
    assert not list(Path("out").iterdir())


def test_collapse_is_judged_by_separation(caplog):
    Monitor().check_separation({"scl_loss": math.log(31), "separation": 0.3}, 50)
    assert "collapsed" not in caplog.text
    model = tiny.model()
    model.bert.encoder.layer[-1].output.LayerNorm.weight.data.zero_()
    model.bert.encoder.layer[-1].output.LayerNorm.bias.data.fill_(1)
    tiny.trainer("out", model, tiny.dataset(), max_steps=24, logging_steps=4, learning_rate=0.0).train()
    assert "collapsed" in caplog.text


def test_a_peft_model_trains_packed_and_resumes(caplog):
    def adapted():
        return peft.get_peft_model(tiny.model(), peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False))

    padded = tiny.step_gradients("out", adapted(), tiny.dataset(), packing=False)
    tiny.assert_same(tiny.step_gradients("out", adapted(), tiny.dataset()), padded)
    assert "packed path" in caplog.text and any("lora_A" in name for name in padded[0])
    trainers = [tiny.trainer("out", adapted(), tiny.dataset(), max_steps=4, save_strategy="epoch") for _ in range(2)]
    trainers[0].train()
    trainers[1].train("out/checkpoint-2")
    tiny.assert_same(trainers[1].model.state_dict(), trainers[0].model.state_dict(), tolerance=0)


def test_hyperparameter_search_rebuilds_the_step_for_each_trial():
    seen = []

    def metric(prediction):
        seen.append((trainer.scl.scl_lambda, len(trainer.step.queue.keys.ids)))
        return accuracy(prediction) | {"closeness": -abs(trainer.scl.scl_lambda - 0.5)}

    extra = {"model_init": lambda: tiny.model(), "eval_dataset": tiny.dataset(), "compute_metrics": metric}
    trainer = tiny.trainer(
        "out",
        None,
        tiny.dataset(),
        extra=extra,
        scl_lambda=1,
        negatives="moco",
        max_steps=1,
        metric_for_best_model="closeness",
    )
    best = trainer.hyperparameter_search(
        lambda trial: {"scl_lambda": trial.suggest_float("scl_lambda", 0.1, 0.9)}, n_trials=3
    )
    assert all(0.1 <= value <= 0.9 and keys == 8 for value, keys in seen) and len(set(seen)) == 3
    assert best.hyperparameters["scl_lambda"] == min(seen, key=lambda trial: abs(trial[0] - 0.5))[0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"scl_lambda": 1.5}, "from 0 to 1"),
        ({"temperature": 0}, "above 0"),
        ({"loss": "hinge"}, "supcon"),
        ({"queue_size": 8}, "--negatives bank"),
        ({"negatives": "moco", "momentum": 2}, "from 0 to 1"),
        ({"margin": 0.3}, "--loss triplet"),
    ],
)
def test_bad_arguments_are_refused(settings, message):
    with pytest.raises(SCLError, match=message):
        SCLTrainingArguments("out", **settings)


def test_missing_labels_and_too_few_classes_are_refused():
    with pytest.raises(SCLError, match="no labels"):
        tiny.trainer("out", tiny.model(), tiny.dataset().remove_columns("label")).train()
    with pytest.raises(SCLError, match="num_labels"):
        tiny.trainer("out", tiny.model(labels=2), tiny.dataset()).train()
