import datasets
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from scl_finetune.training.rows import labels_of
from scl_finetune.training.sampler import ClassAwareSampler, chance_of_positive


def batches(labels, size, seed=0):
    order = np.array(list(ClassAwareSampler(labels, size, seed)))
    return [labels[order[at : at + size]] for at in range(0, len(order), size)]


def share_with_positive(groups):
    return np.mean([(group == label).sum() > 1 for group in groups for label in group])


@given(st.lists(st.integers(1, 30), min_size=1, max_size=20), st.integers(1, 40), st.integers(0, 99))
def test_every_row_comes_once_an_epoch(sizes, batch_size, seed):
    labels = np.repeat(np.arange(len(sizes)) * 3, sizes)
    sampler = ClassAwareSampler(labels, batch_size, seed)
    assert sorted(sampler) == list(range(len(sampler))) and len(sampler) == len(labels)
    assert list(sampler) == list(ClassAwareSampler(labels, batch_size, seed))


@given(st.integers(2, 40), st.integers(2, 12), st.integers(4, 32), st.integers(0, 99))
def test_full_batches_hold_positives_and_two_classes(classes, size, batch_size, seed):
    full = [
        group for group in batches(np.repeat(np.arange(classes), size), batch_size, seed) if len(group) == batch_size
    ]
    assert all(len(set(group)) < len(group) for group in full)
    # Odd rows and a small batch can leave one class alone at the epoch's end.
    assert all(len(set(group)) > 1 for group in full[:-1])


def test_five_thousand_classes():
    labels = np.repeat(np.arange(5000), 10)
    assert share_with_positive(batches(labels, 32)) > 0.99
    assert share_with_positive(batches(np.repeat(np.arange(5000), 5), 32)) > 0.95
    assert 0.005 < chance_of_positive(labels, 32) < 0.007


def test_epochs_differ():
    sampler = ClassAwareSampler(np.arange(40) % 4, 8, 0)
    first = list(sampler)
    sampler.set_epoch(1)
    assert list(sampler) != first


def test_labels_are_read_in_the_order_of_a_shuffled_and_split_data_set():
    for labels in (np.arange(40) % 7, np.eye(40, 5)):
        whole = datasets.Dataset.from_dict({"text": ["a"] * 40, "labels": labels})
        for rows in (whole, whole.select(range(5, 30)), whole.shuffle(0).train_test_split(9, seed=0)["train"]):
            assert labels_of(rows).tolist() == [row["labels"] for row in rows]
