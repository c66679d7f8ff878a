"""A tenth of banking77's labels are flipped. What share of the most suspect tenth are they?"""

from itertools import product

import numpy as np
from common import MINILM, Results, arguments, load
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold, cross_val_predict

from scl_finetune import Predictor, audit


def flip(labels, embeddings, noise, seed):
    random, classes = np.random.default_rng(seed), labels.max() + 1
    flipped = random.permutation(len(labels)) < len(labels) // 10
    centres = np.array([embeddings[labels == at].mean(0) for at in range(classes)])
    centres /= np.linalg.norm(centres, axis=1, keepdims=True)
    most_similar = (centres @ centres.T - 2 * np.eye(classes)).argmax(1)[labels]
    wrong = most_similar if noise == "similar" else (labels + random.integers(1, classes, len(labels))) % classes
    return np.where(flipped, wrong, labels), flipped


def precision(order, flipped):
    return flipped[order[: flipped.sum()]].mean()


def logistic(embeddings, labels, flipped):
    """At its best: of three strengths and two rankings."""
    best = 0
    for strength in (1, 10, 100):
        folds = StratifiedKFold(5, shuffle=True, random_state=0)
        belief = cross_val_predict(
            LogisticRegression(C=strength, max_iter=200), embeddings, labels, cv=folds, method="predict_proba"
        )
        own = belief[np.arange(len(labels)), labels]
        other = np.where(np.eye(belief.shape[1], dtype=bool)[labels], 0, belief).max(1)
        best = max(best, *(precision(np.argsort(score), flipped) for score in (own, own - other)))
    return {"precision": best}


def ours(table, flipped):
    return {"precision": precision(audit(train=table).rows.index.to_numpy(), flipped)}


if __name__ == "__main__":
    parser = arguments(__doc__, "random", "similar")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 2, 3], help="of the flips; 1 served for tuning")
    options = parser.parse_args()
    results, table = Results(options.results, "label_audit"), load(options.data, "banking77", "train")
    (names, true), embeddings = np.unique(table.label, return_inverse=True), Predictor(MINILM).embed(table)
    for noise, seed in product(options.parts, options.seeds):
        (labels, flipped), key = flip(true, embeddings, noise, seed), {"noise": noise, "seed": seed}
        results.measure(logistic, embeddings, labels, flipped, **key, method="logistic regression")
        results.measure(ours, table.assign(label=names[labels]), flipped, **key, method="audit")
    print((100 * results.frame().pivot_table("precision", ["noise", "seed"], "method")).round(1))
