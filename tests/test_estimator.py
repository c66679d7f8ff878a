import pickle

import numpy as np
import pandas as pd
import pytest
import tiny
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline

from scl_finetune import Predictor, SCLClassifier, SCLError

TABLE = tiny.demo(3, 8).set_axis(range(100, 76, -1))


@pytest.fixture
def estimator(encoder):
    return SCLClassifier(encoder, max_steps=15, learning_rate=3e-3, freeze_embeddings=False)


def test_fit_predict_save_load_and_pickle(estimator):
    labels = TABLE.label.map({"account_access": "c10", "billing": "c9", "cancellation": "B"}).reset_index(drop=True)
    with pytest.raises(NotFittedError):
        estimator.predict(TABLE.text)
    probabilities = estimator.fit(TABLE.text, labels).predict_proba(TABLE.text.to_numpy())
    assert list(estimator.classes_) == ["B", "c10", "c9"] and estimator.score(list(TABLE.text), labels) > 0.9
    assert list(estimator.classes_[probabilities.argmax(1)]) == list(estimator.predict(TABLE[["text"]]))
    estimator.save("saved")
    assert list(Predictor("saved").predict(TABLE).prediction) == list(estimator.predict(TABLE.text))
    for copy in (SCLClassifier.load("saved"), pickle.loads(pickle.dumps(estimator))):
        np.testing.assert_array_equal(copy.predict_proba(TABLE.text), probabilities)
    with pytest.raises(SCLError, match="finished run"):
        estimator.save("saved")


def test_it_works_in_scikit_learns_tools(estimator):
    labels = pd.factorize(TABLE.label)[0] * 5
    assert clone(estimator).get_params() == estimator.get_params()
    assert np.isfinite(
        cross_val_score(estimator, TABLE.text, labels, cv=2, scoring="neg_log_loss", error_score="raise")
    ).all()
    grid = {"sclclassifier__scl_lambda": [0, 0.5]}
    search = GridSearchCV(make_pipeline(estimator, LogisticRegression()), grid, cv=2, error_score="raise").fit(
        TABLE.text, labels
    )
    assert set(search.predict(TABLE.text)) == {0, 5, 10}


def test_pairs_and_multi_label(estimator):
    pairs = list(zip(TABLE.text, TABLE.text[::-1], strict=True))
    hot = np.column_stack([pd.get_dummies(TABLE.label, dtype=int), np.zeros(24, int), np.arange(24) % 2])
    predicted = estimator.set_params(max_steps=60).fit(pairs, hot).predict(pairs)
    assert predicted.shape == (24, 5) and (predicted == hot).mean() > 0.85 and not predicted[:, 3].any()


def test_mistakes_are_refused(estimator):
    with pytest.raises(SCLError, match="Did you mean 'temperature'"):
        SCLClassifier(temperatur=0.1)
    with pytest.raises(SCLError, match="one label for each"):
        estimator.fit(TABLE.text, [0, 1])
    with pytest.raises(SCLError, match="no texts"):
        estimator.fit([], [])
