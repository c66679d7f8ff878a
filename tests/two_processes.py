"""Run by torchrun from test_family.py. Each rank saves what it saw."""

import sys

import tiny
import torch

from scl_finetune import finetune

CASES = {
    "mixed": ((), {"class_weights": "balanced"}),
    "contrastive alone": ((), {"scl_lambda": 1, "reduction": "sum"}),
    "cached and accumulated": (
        (),
        {"chunk_size": 3, "gradient_accumulation_steps": 2, "negatives": "bank", "queue_size": 64},
    ),
    "moco": ((), {"negatives": "moco", "queue_size": 7, "queue_sample": 5}),
    "simcse": (("positive", "negative"), {"mode": "simcse"}),
}

if __name__ == "__main__":
    seen = {
        name: tiny.step_gradients(
            "out", tiny.model(), tiny.dataset(32, roles=roles), per_device_train_batch_size=4, **settings
        )
        for name, (roles, settings) in CASES.items()
    }
    assert torch.distributed.get_world_size() == 2
    uneven = {"per_device_train_batch_size": 4, "max_steps": 12, "negatives": "moco", "sampler": "class-aware"}
    uneven["shared_gradient"] = 7
    for name, checkpoint in [("unbroken", None), ("resumed", "unbroken/checkpoint-5")]:
        trainer = tiny.trainer(
            name, tiny.model(dropout=0.1), tiny.dataset(27), save_strategy="steps", save_steps=5, **uneven
        )
        trainer.train(checkpoint)
        seen[name] = trainer.model.state_dict()
    seen["queue"] = trainer.step.queue.state()
    seen["predictions"] = torch.from_numpy(
        tiny.trainer("out", tiny.model(), None, per_device_eval_batch_size=4).predict(tiny.dataset(13)).predictions
    )
    torch.save(seen, f"rank{torch.distributed.get_rank()}.pt")
    finetune(task="demo", model=sys.argv[1], max_steps=4, save_steps=2, best_metric="accuracy", report=False)
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
