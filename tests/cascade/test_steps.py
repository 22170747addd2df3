"""Whole cascades, on made-up vectors whose labels play the model."""

from itertools import takewhile

import numpy as np
import pytest
from scipy import stats

from tablevault.builders.spec import CascadeOptions
from tablevault.engine.cascade import running
from tablevault.engine.cascade.keeping import decode, encode
from tablevault.engine.cascade.steps import State, advance, call_range, joined
from tablevault.engine.cascade.table import UNKNOWN, UNUSABLE, Table, row_ids
from tablevault.engine.cascade.walk import audit_rate, error_budget, standing, table_tolerance
from tablevault.errors import FormatError

CHOICES = ["a", "b", "c", "never"]
DRAW = np.random.default_rng(0)
TRUTH = DRAW.integers(3, size=4000)
VECTORS = (np.eye(8)[TRUTH] + DRAW.normal(0, 0.42, (4000, 8))).astype(np.float32)
IDS = row_ids(b"%d" % row for row in range(4000))


class Job:
    """Plays the engine. Rows are numbers, and only the state's bytes pass from one step to the next."""

    def __init__(self, rows, agreement=0.9, truth=TRUTH, seed=0):
        self.rows, self.truth = list(rows), truth
        self.options = CascadeOptions(agreement=agreement, seed=seed)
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

        def labels(given):
            return np.array([given.get(row, UNKNOWN) for row in self.rows], np.int32)

        failed = [place for place, row in enumerate(self.rows) if row in self.failed]
        answered, corrected = labels(self.answers), labels(self.answers | self.corrections)
        return Table(IDS[self.rows], vectors, answered, corrected, failed)

    def range(self):
        return call_range(self.state, self.table(), self.options)

    def step(self):
        """The rows to ask, and why."""
        before = self.state
        state, positions = advance(before, self.table(), self.options)
        if state is not before:
            self.stored = encode(state)
        rows = [self.rows[place] for place in positions]
        purposes = [("audit", walk.ids[walk.audits]) for walk in state.walks]
        purposes += [("after_stop", walk.ids) for walk in state.walks]
        purposes += [("training", state.training.bought), ("too_few", state.too_few)]
        return rows, next((name for name, ids in purposes if rows and IDS[rows[0]] in ids), None)

    def ask(self, rows, purpose, fails=False):
        for row in rows:
            assert row not in self.answers and row not in self.corrections and row not in self.failed
            self.asked.append((row, purpose))
            if fails:
                self.failed.add(row)
            else:
                self.answers[row] = self.truth[row]

    def run(self, until=None, failing=()):
        """Gives the walks, or with `until` the rows that are next."""
        while (step := self.step())[0]:
            rows, purpose = step
            if until and purpose == until:
                return rows
            self.ask(rows, purpose, purpose in failing)
        table, walks = self.table(), self.state.walks
        self.predicted = {
            self.rows[row]: label
            for walk, places in standing(walks, table)
            for row, label in zip(table.find(walk.ids[places]), walk.predicted[places], strict=True)
        }
        others = {*self.answers, *self.corrections, *self.failed} & {*self.rows}
        assert sorted([*self.predicted, *others]) == sorted(self.rows)
        return walks

    def labels(self):
        return running.describe_labels(self.state.walks, self.table(), CHOICES, self.options.agreement)

    def wrong(self):
        return sum(label != self.truth[row] for row, label in self.predicted.items())

    def asked_for(self, purpose):
        return {row for row, each in self.asked if each == purpose}

    def is_within_the_bound(self):
        """The chance that more are wrong than allowed, given the disagreements before the last prediction."""
        walks = [walk for walk in self.state.walks if len(walk.kept())]
        last = walks[-1].disagrees[walks[-1].audits < walks[-1].kept()[-1]].sum()
        earlier = takewhile(lambda walk: walk.salt != walks[-1].salt, self.state.walks)
        passed = last + sum(walk.disagreements for walk in earlier)
        (rate,) = {walk.rate for walk in self.state.walks}
        budget = error_budget(self.options.agreement, len(self.rows))
        return stats.nbinom.sf(budget, passed + 1, rate) <= 0.05 + 1e-9


def audits(walk):
    return len(walk.counted_audits()[0])


def trained_on(walk):
    return set(np.flatnonzero(np.isin(IDS, walk.trained_on)))


@pytest.fixture(scope="module")
def first():
    job = Job(range(1000))
    job.run()
    return job


@pytest.fixture
def job(first):
    """A finished cascade of 1,000 rows, to change."""
    job = Job(range(1000))
    job.stored, job.answers, job.predicted = first.stored, dict(first.answers), first.predicted
    return job


def test_it_avoids_most_calls_and_accounts_for_each_row(first):
    (walk,), labels = first.state.walks, first.labels()
    assert len(first.predicted) > 600 and first.wrong() <= 100 and first.is_within_the_bound()
    assert len(first.asked) == 1000 - len(first.predicted)
    assert 0 < audits(walk) <= len(first.asked_for("audit"))
    assert trained_on(walk) == first.asked_for("training")
    assert ((walk.confidences > 1 / 3) & (walk.confidences <= 1)).all()
    assert sum(each.audits for each in labels) == audits(walk)
    assert sum(each.disagreements for each in labels) == walk.disagreements > 0
    assert sum(each.missed for each in labels) == walk.disagreements


def test_a_label_rarer_than_the_disagreement_allowed_is_named(first):
    assert [each.label for each in first.labels() if each.rare] == ["never"]


def test_an_unchanged_rerun_asks_nothing_and_needs_no_vector(job):
    state, before = job.state, job.predicted
    assert advance(state, job.table(), job.options)[0] is state
    assert job.range() == (0, 0)
    job.run()
    assert (job.asked, job.embedded, job.predicted) == ([], set(), before)


def test_resuming_after_every_answer_in_any_order_gives_the_same_audits_within_the_planned_range():
    whole, resumed, draw = Job(range(260), 0.93), Job(range(260), 0.93), np.random.default_rng(1)
    whole.run()
    while True:
        least, most = resumed.range()
        assert least <= len(whole.asked) - len(resumed.asked) <= most
        rows, purpose = resumed.step()
        if not rows:
            break
        resumed.ask([int(draw.choice(rows))], purpose)
        draw.shuffle(resumed.rows)
    resumed.run()
    assert {purpose for _, purpose in whole.asked} == {"training", "audit", "after_stop"}
    assert sorted(resumed.asked) == sorted(whole.asked)
    assert (resumed.stored, resumed.predicted) == (whole.stored, whole.predicted)


def test_the_seed_chooses_the_training_and_the_audits(first):
    seeded = Job(range(1000), seed=1)
    assert set(seeded.step()[0]) != {row for row, _ in first.asked[:20]}
    seeded.run()
    assert seeded.state.walks[0].salt != first.state.walks[0].salt


def test_a_walk_after_a_lost_state_draws_new_audits_among_the_rows_that_the_first_passed_over(job, first):
    job.stored = encode(State())
    (walk,) = job.run()
    assert audits(walk) > 0.5 * walk.rate * len(job.predicted)
    assert job.state.walks[0].salt != first.state.walks[0].salt


def test_answers_and_corrections_on_record_train_for_free_and_are_no_audits():
    job = Job(range(1000))
    job.answers = {row: TRUTH[row] for row in range(200)} | {200: UNUSABLE}
    job.corrections = {row: TRUTH[row] for row in range(300, 350)} | {0: 3}
    (walk,) = job.run()
    assert len(job.predicted) + len(job.asked) == 1000 - 251
    assert audits(walk) <= len(job.asked_for("audit"))
    assert trained_on(walk) == {*range(200), *range(300, 350), *job.asked_for("training")}
    assert len(job.state.walks[0].ids) == 1000 - 251 - len(job.asked_for("training"))
    assert 3 in job.state.training.classifier.labels


def test_a_classifier_that_is_sure_and_wrong_is_stopped_by_the_audits():
    """The model changes its mind after the training, so that every prediction is wrong."""
    runs, misses = 100, 0
    for seed in range(runs):
        job = Job(range(300), truth=np.zeros(300, int), seed=seed)
        job.run(until="audit")
        job.truth = np.full(300, 3)
        (walk,) = job.run()
        assert job.wrong() == len(job.predicted) and job.asked_for("after_stop")
        assert job.labels()[3].missed == walk.tolerance + 1
        misses += job.wrong() > 30
    assert misses <= stats.binom.ppf(0.99, runs, 0.05)


@pytest.mark.parametrize("fate", ["failed", "corrected", "removed"])
def test_an_audit_without_an_answer_is_a_disagreement(fate):
    job = Job(range(500))
    drawn = job.run(until="audit")
    if fate == "failed":
        job.failed.update(drawn)
    elif fate == "corrected":
        job.corrections = {row: TRUTH[row] for row in drawn}
    else:
        job.rows = [row for row in job.rows if row not in drawn]
    (walk,) = job.run()
    assert (
        walk.counted_audits()[1].tolist()
        == [UNKNOWN] * walk.disagreements
        == [UNKNOWN] * (walk.tolerance + 1)
    )
    assert job.asked_for("after_stop") and not job.asked_for("audit")


def test_a_failed_audit_that_is_retried_counts_by_its_answer():
    job, unbroken = Job(range(500)), Job(range(500))
    job.ask(job.run(until="audit"), "audit", fails=True)
    assert job.step()[1] == "after_stop"
    job.failed.clear()
    assert job.run()[0].disagreements == unbroken.run()[0].disagreements
    assert job.predicted == unbroken.predicted


def test_audits_still_count_when_their_rows_are_corrected_or_removed(job, first):
    audited, before = sorted(first.asked_for("audit")), job.predicted
    added = list(range(1000, 1000 + len(audited[::2])))  # so that the table keeps its size
    job.rows = [row for row in job.rows if row not in audited[::2]] + added
    job.corrections = dict.fromkeys([*audited[1::2], *added], 3)
    job.run()
    assert [each.but(rare=False) for each in job.labels()] == [
        each.but(rare=False) for each in first.labels()
    ]
    assert (job.asked, job.predicted) == ([], before)


@pytest.mark.parametrize("size", [0, 1, 60])
def test_a_small_table_goes_to_the_model(size):
    job = Job(range(size))
    assert job.range() == (size, size)
    assert job.run() == () and len(job.asked_for("too_few")) == len(job.asked) == size
    assert not job.embedded and job.labels() == ()


def test_with_no_usable_answer_each_row_is_asked_once():
    for job, failing in ((Job(range(300), truth=[UNUSABLE] * 300), ()), (Job(range(300)), ["training"])):
        walks = job.run(failing=failing)
        assert len(job.asked_for("training")) == len(job.asked) == 300 and not walks


def test_a_table_with_one_label_is_predicted():
    job = Job(range(500), truth=[2] * 500)
    job.run()
    assert len(job.asked_for("training")) == 40 and set(job.predicted.values()) == {2}


def test_a_few_new_rows_go_to_the_model_and_leave_the_rest_alone(job):
    job.rows, before = job.rows + list(range(1000, 1020)), job.predicted
    assert job.range() == (20, 20)
    job.run()
    assert job.predicted == before and len(job.asked_for("too_few")) == 20 and job.is_within_the_bound()


def test_appended_rows_go_on_at_the_same_rate_with_the_tolerance_that_is_left(job):
    job.rows, before = job.rows + list(range(1000, 4000)), job.predicted
    one, two = job.run()
    assert before.items() < job.predicted.items() and min(row for row, _ in job.asked) >= 1000
    assert one.salt != two.salt and len(two.trained_on) > len(one.trained_on)
    assert one.disagreements + two.tolerance == table_tolerance(one.rate, 4000, job.options)
    assert job.is_within_the_bound() and len(job.asked) < 1000


def test_a_table_that_has_outgrown_its_rate_is_audited_afresh_at_a_lower_one():
    job = Job(range(500))
    (before,) = job.run()
    job.rows = list(range(4000))
    (walk,) = job.run()
    assert walk.rate < before.rate and job.is_within_the_bound()


def test_the_walks_of_release_0_2_at_other_rates_are_audited_again(job):
    job.rows = list(range(2000))
    one, two = job.run()
    two = two.but(rate=audit_rate(100, 50, 0.95))
    job.stored, job.asked = encode(job.state.but(walks=(one, two), rows_seen=0)), []
    assert job.run()[1].salt != two.salt and job.is_within_the_bound()
    assert min(row for row, _ in job.asked) >= 1000


def test_only_walks_that_follow_the_same_first_walk_are_joined(job, first):
    job.rows = list(range(2000))
    job.run()
    apart = Job(range(1000), seed=1)
    apart.run()
    assert [each.salt for each in joined(first.state, job.state).walks] == [
        each.salt for each in job.state.walks
    ]
    assert len(joined(apart.state, job.state).walks) == 1


def test_the_stored_classifier_serves_when_more_training_could_add_little():
    job = Job(range(1500))
    job.answers = {row: TRUTH[row] for row in range(1000)}
    job.run()
    job.rows, job.asked, job.embedded = job.rows + list(range(1500, 1800)), [], set()
    walks = job.run()
    assert not job.asked_for("training") and job.embedded == set(range(1500, 1800))
    assert len(walks[1].kept()) > 100


@pytest.mark.parametrize(
    ("rows", "starts_afresh"),
    [(range(100, 1100), False), (range(300, 1300), True), (range(850), False), (range(500), True)],
    ids=["a tenth edited", "many edited", "some removed", "half removed"],
)
def test_the_bound_holds_after_edits_and_removals_within_the_planned_calls(job, first, rows, starts_afresh):
    job.rows = list(rows)
    least, most = job.range()
    walks = job.run()
    assert job.is_within_the_bound() and least <= len(job.asked) <= most
    assert (walks[0].salt != first.state.walks[0].salt) == starts_afresh
    assert job.state.walks_started == 1 + len(walks) - (not starts_afresh)


def test_a_table_that_has_become_small_goes_to_the_model(job):
    job.rows = list(range(50))
    assert job.run() == () and not job.predicted


def test_raising_the_agreement_walks_again_and_lowering_it_asks_nothing(job):
    before, answered, salt = job.predicted, len(job.answers), job.state.walks[0].salt
    job.options = CascadeOptions(agreement=0.8, seed=5)
    job.run()
    assert (job.asked, job.predicted) == ([], before)
    job.options = CascadeOptions(agreement=0.97)
    least, most = job.range()
    job.run()
    assert least <= len(job.asked) < most == 1000 - answered and job.state.walks[0].salt != salt
    assert job.is_within_the_bound() and job.wrong() <= 30
    assert len(job.predicted) + len(job.answers) == 1000


def test_a_stated_guarantee_is_rounded_down():
    assert [running._percent(share) for share in (2 / 3, 0.85, 0.29)] == ["66.66%", "85%", "29%"]


@pytest.mark.parametrize("given", [(1.0, 0.9), (0.0, 0.9), (95.0, 0.9), (float("nan"), 0.9), (0.9, 1.0)])
def test_a_share_outside_zero_to_one_is_refused(given):
    with pytest.raises(ValueError, match="above 0 and below 1"):
        CascadeOptions(agreement=given[0], confidence=given[1])


def test_a_damaged_state_is_refused(job):
    for data in (job.stored[:-9], job.stored.replace(b"<f4", b"|O8"), b""):
        with pytest.raises(FormatError, match="damaged"):
            decode(data, State)
