"""Half precision and CUDA graphs on a real device: TEST_GPU=0 pytest tests/test_gpu.py"""

import peft
import pytest
import tiny
import torch
import transformers

from scl_finetune import SCLTrainer
from scl_finetune.model import graphs

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU, named by TEST_GPU")
ROWS = 160


@pytest.fixture
def replays(monkeypatch):
    seen, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: seen.append(graph) or replay(graph))
    return seen


def gradients(model, kind=SCLTrainer, family="bert", **settings):
    return tiny.step_gradients("out", model, tiny.dataset(ROWS, family=family), kind, use_cpu=False, **settings)


@pytest.mark.parametrize("family", tiny.PACKED)
@pytest.mark.parametrize("batch", [8, 13])
def test_replayed_gradients_are_the_stock_trainers(family, batch, replays):
    settings = {"family": family, "per_device_train_batch_size": batch}
    expected = gradients(tiny.model(family), transformers.Trainer, **settings)
    tiny.assert_same(gradients(tiny.model(family), scl_lambda=0, **settings), expected)
    assert len(replays) > len(expected) / 2


@pytest.mark.parametrize("family", tiny.PACKED)
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_is_as_near_float32_as_the_padded_path_is(family, precision, replays):
    def run(**settings):
        # Clipping takes fp16's loss scale out of the gradients; at this bound it does nothing else.
        steps = gradients(tiny.model(family), family=family, max_grad_norm=1e9, **settings)
        return torch.stack([torch.cat([part.flatten() for part in step.values()]) for step in steps])

    exact, padded, packed = run(packing=False), run(packing=False, **{precision: True}), run(**{precision: True})
    finite = (padded + packed).isfinite().all(1)  # fp16 overflows until its scale has settled
    assert replays and finite[-5:].all()
    assert 0 < (packed - exact)[finite].norm() < 2 * (padded - exact)[finite].norm()


@pytest.mark.parametrize(
    "settings",
    [
        {"gradient_accumulation_steps": 3},
        {"pooling": "mean", "projection": True},
        {"negatives": "moco"},
        {"negatives": "bank"},
        {"mode": "simcse"},
        {"shared_gradient": 7},
        {"dataloader_num_workers": 1},
    ],
)
def test_replays_draw_the_dropout_that_launches_would(settings, replays, monkeypatch):
    actual = gradients(tiny.model(dropout=0.1), **settings)
    assert replays
    monkeypatch.setattr(graphs, "SIGHTINGS", ROWS)
    tiny.assert_same(actual, gradients(tiny.model(dropout=0.1), **settings))


def move_weights(model):
    for weight in model.parameters():
        weight.data = weight.data * 0.9


CHANGES = {
    "nothing": lambda model: None,
    "moved weights": move_weights,
    "a frozen layer": lambda model: model.bert.encoder.layer[0].requires_grad_(False),
    "dropped gradients": lambda model: model.zero_grad(),
    "a module's hook": lambda model: model.bert.pooler.register_forward_hook(lambda _, __, output: output / 2),
    "a weight's hook": lambda model: model.classifier.weight.register_hook(torch.neg),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_callback_may_change_the_model_after_it_was_recorded(change, replays):
    class Meddler(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, model, **_):
            if state.global_step == 10:
                CHANGES[change](model)

    def trained(kind, **settings):
        model, extra = tiny.model(), {"callbacks": [Meddler()]}
        settings |= {"optim": "sgd", "learning_rate": 0.1, "train_sampling_strategy": "sequential", "max_steps": 20}
        tiny.trainer("out", model, tiny.dataset(ROWS), kind, extra, use_cpu=False, **settings).train()
        return model.state_dict()

    tiny.assert_same(trained(SCLTrainer, scl_lambda=0), trained(transformers.Trainer))
    assert replays


def test_adapters_are_replayed(replays):
    def adapted():
        return peft.get_peft_model(tiny.model(), peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False))

    tiny.assert_same(gradients(adapted()), gradients(adapted(), packing=False))
    assert replays


def test_a_subclass_with_two_forward_passes_and_the_gradient_cache_get_no_graphs(replays):
    class Twice(SCLTrainer):
        def compute_loss(self, *args, **kwargs):
            return (super().compute_loss(*args, **kwargs) + super().compute_loss(*args, **kwargs)) / 2

    expected = gradients(tiny.model(), packing=False)
    tiny.assert_same(gradients(tiny.model(), Twice), expected)
    tiny.assert_same(gradients(tiny.model(), chunk_size=3), expected)
    assert not replays


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_run_learns_and_its_checkpoint_predicts_the_same_on_a_cpu(train, precision, replays):
    run = train(precision=precision, max_steps=80, learning_rate=3e-3, freeze_embeddings=False)
    table = tiny.demo()
    ours = run.predictor().predict(list(table.text))
    stock = transformers.pipeline("text-classification", str(run.path), device="cpu")(list(table.text))
    assert replays and (ours.prediction == table.label).mean() > 0.7
    assert list(ours.confidence) == pytest.approx([result["score"] for result in stock], abs=2e-3)
