import subprocess
import sys

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

from tablevault.engine.cascade.classifier import fit

pytestmark = pytest.mark.filterwarnings("error")


def points(labels):
    labels = np.array(labels, np.int32)
    vectors = np.eye(40)[labels] + np.random.default_rng(0).normal(0, 0.1, (len(labels), 40))
    return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32), labels


@pytest.mark.parametrize("seen", [[2, 5], [0, 3, 4, 7]])
def test_the_arrays_predict_as_scikit_learn_does(seen):
    vectors, labels = points(seen * 10)
    penalty = {"alpha": 1 / 30} if "alpha" in LogisticRegression().get_params() else {"C": 30}
    reference = LogisticRegression(**penalty).fit(vectors, labels)
    chances = np.sort(reference.predict_proba(vectors))
    found = fit(vectors, labels).predict(7 * vectors)
    assert found.labels.tolist() == reference.predict(vectors).tolist()
    assert found.confidences == pytest.approx(chances[:, -1], abs=0.01)
    assert found.margins == pytest.approx(np.log(chances[:, -1] / chances[:, -2]), abs=0.1)


def test_it_goes_on_from_an_earlier_classifier_as_labels_come_and_go():
    classifier = None
    for seen in ([3, 3], [3, 6], [1, 3, 6], range(30), [6, 35], [2]):
        vectors, labels = points(seen)
        classifier = fit(vectors, labels, classifier)
        found = classifier.predict(vectors)
        assert found.labels.tolist() == list(seen)
        assert np.isfinite(found.margins).all() and ((found.confidences > 0) & (found.confidences <= 1)).all()


def test_a_zero_vector_gets_a_prediction_that_is_unsure():
    assert fit(*points([0, 1] * 5)).predict(np.zeros((1, 40))).confidences[0] < 0.7


def test_scikit_learn_is_needed_only_to_train_and_its_absence_names_the_extra():
    program = """
import sys
sys.modules["sklearn"] = None
from tablevault.engine.cascade.steps import CascadeOptions, State, Table, advance, call_range, np, row_ids
ids, unknown = row_ids(b"%d" % row for row in range(1000)), np.full(1000, -1)
given = State(), Table(ids, None, unknown, unknown, []), CascadeOptions(agreement=0.9)
print(call_range(*given))
advance(*given)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "(40, 1000)\n"
    assert 'TableVaultError: a cascade needs the extra "cascade": run pip install ".[cascade]"' in done.stderr
