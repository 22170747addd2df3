"""Whole cascades, on made-up vectors whose labels play the model."""

import numpy as np
import pytest
from scipy import stats

from tablevault.engine.cascade.result import Guarantee
from tablevault.engine.cascade.steps import Ask, State, advance, call_range, decode, encode
from tablevault.engine.cascade.table import Settings, Table
from tablevault.errors import ArgumentError, FormatError

CHOICES = ["a", "b", "c", "never"]
DRAW = np.random.default_rng(0)
TRUTH = DRAW.integers(3, size=4000)
VECTORS = (np.eye(8)[TRUTH] + DRAW.normal(0, 0.42, (4000, 8))).astype(np.float32)


class Job:
    """Plays the engine. Rows are numbers, and only the state's bytes pass from one step to the next."""

    def __init__(self, rows, agreement=0.9, truth=TRUTH, seed=0):
        self.rows, self.truth = list(rows), truth
        self.settings = Settings(agreement, seed=seed)
        self.answers, self.corrections, self.failed = {}, {}, set()
        self.stored, self.asked, self.embedded = encode(State()), [], set()

    @property
    def state(self):
        return decode(self.stored, State)

    def table(self):
        def vectors(positions):
            rows = np.array(self.rows)[positions]
            self.embedded.update(rows.tolist())
            return VECTORS[rows]

        def by_position(given):
            return {place: given[row] for place, row in enumerate(self.rows) if row in given}

        failed = [place for place, row in enumerate(self.rows) if row in self.failed]
        keys = [b"%d" % row for row in self.rows]
        return Table(keys, 4, vectors, by_position(self.answers), by_position(self.corrections), failed)

    def range(self):
        return call_range(self.state, self.table(), self.settings)

    def step(self):
        state = self.state
        step = advance(state, self.table(), self.settings)
        if step.state is not state:
            self.stored = encode(step.state)
        return step

    def ask(self, positions, purpose, fails=False):
        for row in (self.rows[place] for place in positions):
            assert row not in self.answers and row not in self.corrections and row not in self.failed
            self.asked.append((row, purpose))
            if fails:
                self.failed.add(row)
            else:
                self.answers[row] = self.truth[row]

    def run(self, until=None, failing=()):
        while isinstance(step := self.step(), Ask):
            if step.purpose == until:
                return step
            self.ask(step.rows, step.purpose, step.purpose in failing)
        self.predicted = {
            self.rows[place]: label
            for walk in step.result.walks
            for place, label in zip(walk.rows, walk.labels, strict=True)
        }
        others = {*self.answers, *self.corrections, *self.failed} & {*self.rows}
        assert sorted([*self.predicted, *others]) == sorted(self.rows)
        return step.result

    def wrong(self):
        return sum(label != self.truth[row] for row, label in self.predicted.items())

    def asked_for(self, purpose):
        return {row for row, each in self.asked if each == purpose}


@pytest.fixture(scope="module")
def first():
    job = Job(range(1000))
    return job, job.run()


@pytest.fixture
def job(first):
    """A finished cascade of 1,000 rows, to change."""
    job = Job(range(1000))
    job.stored, job.answers, job.predicted = first[0].stored, dict(first[0].answers), first[0].predicted
    return job


def test_it_avoids_most_calls_and_accounts_for_each_row(first):
    job, result = first
    (walk,) = result.walks
    assert result.predicted == len(job.predicted) > 600 and job.wrong() <= 100
    assert len(job.asked) == 1000 - result.predicted and not result.is_too_small
    assert 0 < walk.audits <= len(job.asked_for("audit"))
    assert set(walk.trained_on) == job.asked_for("training")
    assert ((walk.confidences > 1 / 3) & (walk.confidences <= 1)).all()
    assert sum(each.audits for each in result.by_label) == walk.audits
    assert sum(each.disagreements for each in result.by_label) == walk.disagreements > 0
    assert sum(each.missed for each in result.by_label) == walk.disagreements
    assert str(result.guarantee) == "agrees with the model on at least 90% of rows, with 95% confidence"
    assert result.guarantee.meets(job.settings)


def test_a_label_rarer_than_the_disagreement_allowed_is_named(first):
    assert first[1].rare_labels == (3,)
    assert '1 label rarer than the disagreement allowed: "never".' in first[1].rare_label_warning(CHOICES)


def test_an_unchanged_rerun_asks_nothing_and_needs_no_vector(job):
    state, before = job.state, job.predicted
    assert advance(state, job.table(), job.settings).state is state
    assert job.range() == (0, 0)
    job.run()
    assert (job.asked, job.embedded, job.predicted) == ([], set(), before)


def test_resuming_after_every_answer_in_any_order_gives_the_same_audits_within_the_planned_range():
    whole, resumed, draw = Job(range(260), 0.93), Job(range(260), 0.93), np.random.default_rng(1)
    whole.run()
    while True:
        least, most = resumed.range()
        assert least <= len(whole.asked) - len(resumed.asked) <= most
        if not isinstance(step := resumed.step(), Ask):
            break
        resumed.ask([draw.choice(step.rows)], step.purpose)
        draw.shuffle(resumed.rows)
    resumed.run()
    assert {purpose for _, purpose in whole.asked} == {"training", "audit", "after_stop"}
    assert sorted(resumed.asked) == sorted(whole.asked)
    assert (resumed.stored, resumed.predicted) == (whole.stored, whole.predicted)


def test_the_seed_chooses_the_training_and_the_audits(first):
    seeded = Job(range(1000), seed=1)
    assert set(seeded.step().rows) != {row for row, _ in first[0].asked[:20]}
    seeded.run()
    assert seeded.state.walks[0].salt != first[0].state.walks[0].salt


def test_a_walk_after_a_lost_state_draws_new_audits_among_the_rows_that_the_first_passed_over(job, first):
    job.stored = encode(State())
    (walk,) = job.run().walks
    assert walk.audits > 0.5 * job.state.walks[0].rate * len(walk.rows)
    assert job.state.walks[0].salt != first[0].state.walks[0].salt


def test_answers_and_corrections_on_record_train_for_free_and_are_no_audits():
    job = Job(range(1000))
    job.answers = {row: TRUTH[row] for row in range(200)} | {200: None}
    job.corrections = {row: TRUTH[row] for row in range(300, 350)} | {0: 3}
    result = job.run()
    assert result.predicted + len(job.asked) == 1000 - 251
    assert result.walks[0].audits <= len(job.asked_for("audit"))
    assert set(result.walks[0].trained_on) == {*range(200), *range(300, 350), *job.asked_for("training")}
    assert len(job.state.walks[0].ids) == 1000 - 251 - len(job.asked_for("training"))
    assert 3 in job.state.training.classifier.labels


def test_a_classifier_that_is_sure_and_wrong_is_stopped_by_the_audits():
    """The model changes its mind after the training, so that every prediction is wrong."""
    runs, misses = 100, 0
    for seed in range(runs):
        job = Job(range(300), truth=np.zeros(300, int), seed=seed)
        job.run(until="audit")
        job.truth = np.full(300, 3)
        result = job.run()
        assert job.wrong() == result.predicted and job.asked_for("after_stop")
        assert result.by_label[3].missed == job.state.walks[0].tolerance + 1
        misses += job.wrong() > 30
    assert misses <= stats.binom.ppf(0.99, runs, 0.05)


@pytest.mark.parametrize("fate", ["failed", "corrected", "removed"])
def test_an_audit_without_an_answer_is_a_disagreement(fate):
    job = Job(range(500))
    audits = [job.rows[place] for place in job.run(until="audit").rows]
    if fate == "failed":
        job.failed.update(audits)
    elif fate == "corrected":
        job.corrections = {row: TRUTH[row] for row in audits}
    else:
        job.rows = [row for row in job.rows if row not in audits]
    (walk,) = job.run().walks
    assert walk.audits == walk.disagreements == walk.unanswered == job.state.walks[0].tolerance + 1
    assert job.asked_for("after_stop") and not job.asked_for("audit")


def test_a_failed_audit_that_is_retried_counts_by_its_answer():
    job, unbroken = Job(range(500)), Job(range(500))
    job.ask(job.run(until="audit").rows, "audit", fails=True)
    assert job.step().purpose == "after_stop"
    job.failed.clear()
    assert job.run().walks[0].disagreements == unbroken.run().walks[0].disagreements
    assert job.predicted == unbroken.predicted


def test_audits_still_count_when_their_rows_are_corrected_or_removed(job, first):
    audited, before = sorted(first[0].asked_for("audit")), job.predicted
    job.rows = [row for row in job.rows if row not in audited[::2]]
    job.corrections = dict.fromkeys(audited[1::2], 3)
    assert job.run().by_label == first[1].by_label
    assert (job.asked, job.predicted) == ([], before)


@pytest.mark.parametrize("size", [0, 1, 60])
def test_a_small_table_goes_to_the_model_and_says_so(size):
    job = Job(range(size))
    assert job.range() == (size, size)
    result = job.run()
    assert len(job.asked_for("too_few")) == len(job.asked) == size and result.is_too_small == (size > 0)
    assert not job.embedded and result.rare_label_warning(CHOICES) is None
    assert result.guarantee == Guarantee(size, 0, 1.0)


def test_with_no_usable_answer_each_row_is_asked_once():
    for job, failing in ((Job(range(300), truth=[None] * 300), ()), (Job(range(300)), ["training"])):
        result = job.run(failing=failing)
        assert len(job.asked_for("training")) == len(job.asked) == 300 and not result.walks


def test_a_table_with_one_label_is_predicted():
    job = Job(range(500), truth=[2] * 500)
    job.run()
    assert len(job.asked_for("training")) == 40 and set(job.predicted.values()) == {2}


def test_a_few_new_rows_go_to_the_model_and_leave_the_rest_alone(job):
    job.rows, before = job.rows + list(range(1000, 1020)), job.predicted
    assert job.range() == (20, 20)
    result = job.run()
    assert job.predicted == before and len(job.asked_for("too_few")) == 20 and not result.is_too_small
    assert result.guarantee == Guarantee(1020, 100, 0.95)


def test_appended_rows_get_a_walk_of_their_own_and_the_risks_add_up(job):
    job.rows, before = job.rows + list(range(1000, 4000)), job.predicted
    result = job.run()
    assert before.items() < job.predicted.items() and min(row for row, _ in job.asked) >= 1000
    assert [walk.budget for walk in result.walks] == [100, 300]
    assert len({walk.salt for walk in job.state.walks}) == 2
    assert len(result.walks[1].trained_on) > len(result.walks[0].trained_on)
    assert result.guarantee == Guarantee(4000, 400, 0.9) and not result.guarantee.meets(job.settings)


def test_the_stored_classifier_serves_when_more_training_could_add_little():
    job = Job(range(1500))
    job.answers = {row: TRUTH[row] for row in range(1000)}
    job.run()
    job.rows, job.asked, job.embedded = job.rows + list(range(1500, 1800)), [], set()
    result = job.run()
    assert not job.asked_for("training") and job.embedded == set(range(1500, 1800))
    assert len(result.walks[1].rows) > 100


def test_edited_rows_add_a_budget_and_the_old_one_stays(job):
    job.rows = list(range(300, 1300))
    assert job.run().guarantee == Guarantee(1000, 130, 0.9)


def test_removed_rows_weaken_the_guarantee_until_the_predictions_left_are_fewer_than_the_budget(job):
    job.rows = list(range(500))
    assert job.run().guarantee == Guarantee(500, 100, 0.95)
    job.rows = list(range(50))
    assert job.run().guarantee == Guarantee(50, len(job.predicted), 1.0) and not job.asked


def test_raising_the_agreement_walks_again_and_lowering_it_asks_nothing(job):
    before, answered, salt = job.predicted, len(job.answers), job.state.walks[0].salt
    job.settings = Settings(0.8, seed=5)
    job.run()
    assert (job.asked, job.predicted) == ([], before)
    job.settings = Settings(0.97)
    least, most = job.range()
    result = job.run()
    assert least <= len(job.asked) < most == 1000 - answered and job.state.walks[0].salt != salt
    assert result.guarantee == Guarantee(1000, 30, 0.95) and job.wrong() <= 30
    assert result.predicted + len(job.answers) == 1000


def test_a_stated_guarantee_is_rounded_down():
    assert "at least 66.66% of rows, with 85% confidence" in str(Guarantee(3, 1, 0.85))


@pytest.mark.parametrize("given", [(1,), (0,), (95,), (float("nan"),), (0.9, 1)])
def test_a_share_outside_zero_to_one_is_refused(given):
    with pytest.raises(ArgumentError, match="above 0 and below 1"):
        Settings(*given)


def test_a_repeated_key_and_an_unknown_label_are_refused():
    with pytest.raises(ArgumentError, match="key of its own"):
        Job([1, 2, 1]).run()
    with pytest.raises(ArgumentError, match="4 is not a position among"):
        Job([0], truth=[4]).run()


def test_a_damaged_state_is_refused(job):
    for data in (job.stored[:-9], job.stored.replace(b"<f4", b"|O8"), b""):
        with pytest.raises(FormatError, match="damaged"):
            decode(data, State)
