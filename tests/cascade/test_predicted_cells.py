"""Predicted cells are explained, corrected, scored, exported, shared and forgotten as what they are."""

import json

import pandas as pd
import pytest
from cascade.labelling import CHOICES, TRUTH, Labelling, docs
from support import execute, index_of

from tablevault import BudgetError, TableVault, TableVaultWarning, llm


def kept_states(tv):
    """The files that hold a classifier or a walk, wherever they lie."""
    return [each for each in tv.path.rglob("*") if each.is_file() and b"\xaatrained_on" in each.read_bytes()]


def test_explain_gives_the_confidence_the_training_calls_and_the_audit(done):
    row, note = min(done.marked().items())
    cell, (walk,) = done.tv.explain("out", row, "colour"), done.first.cascades["colour"]["walks"]
    prediction = cell.prediction
    assert (cell.state, cell.call, cell.builder) == ("predicted", None, "colour")
    assert 1 / 3 < prediction.confidence <= 1 and note == f"{prediction.confidence:.4f} {walk['id']}"
    (training,) = prediction.training
    assert training.process_id == done.first.id and set(training.keys) < set(done.paid)
    assert training.calls == len(training.keys) == prediction.trained_on
    assert training.cost == pytest.approx(done.first.cost * training.calls / len(done.paid))
    assert (prediction.audit.audits, prediction.audit.most_wrong) == (walk["audits"], 40)
    assert {(each.table, each.column) for each in cell.inputs} >= {("docs", "text"), ("docs", "vector")}
    assert "predicted by its cascade's classifier" in repr(
        cell
    ) and f"trained on {training.calls} calls" in repr(cell)
    assert json.loads(json.dumps(cell.to_dict()))["prediction"]["audit"]["audits"] == walk["audits"]
    asked = done.tv.explain("out", done.paid[0], "colour")
    assert (asked.state, asked.prediction) == ("computed", None) and "prediction" not in asked.to_dict()
    assert "vector" not in [each.column for each in asked.inputs]


def test_a_table_downstream_explains_its_cell_by_the_prediction(done):
    done.tv.build("next", rows="out", columns={"copy": "<<out.colour[self.key]>>"})
    cell = done.tv.explain("next", min(done.marked()), "copy")
    assert cell.inputs[0].state == "predicted" and cell.inputs[0].prediction.training[0].keys == ()


@pytest.mark.parametrize("verdict", ["corrected", "confirmed"])
@pytest.mark.parametrize("refreshes", [False, True])
def test_a_verdict_stands_over_a_prediction_and_withdrawing_it_brings_that_back(done, verdict, refreshes):
    cells, marks, row = done.cells(), done.marked(), done.wrong()[0]
    if verdict == "corrected":
        done.tv.correct("out", row, "colour", CHOICES[TRUTH[row]])
    else:
        done.tv.confirm("out", [row], "colour")
    if refreshes:
        done.build(nthreads=2)
    assert list(done.marked(verdict)) == [row] and row not in done.marked()
    cell = done.tv.explain("out", row, "colour")
    assert cell.state == verdict and cell.prediction.audit
    found = done.tv.get_verdicts("out", "colour")
    assert (found["answer"][0], found["agrees"][0]) == (cells[row], verdict == "confirmed")
    done.tv.withdraw_correction("out", row, "colour")
    assert (done.cells(), done.marked(), done.asked()) == (cells, marks, [])


def test_a_row_whose_correction_lapsed_goes_to_the_model(done):
    row, frame = min(done.marked()), docs(range(800))
    done.tv.correct("out", row, "colour", "blue")
    frame.loc[row, "text"] += " again"
    done.ingest(frame)
    done.tv.refresh()
    assert list(done.marked("lapsed")) == [row] and row in done.asked()


def test_rows_dropped_by_hand_leave_the_others_marked(done):
    marks, frame = done.marked(), done.tv.get_dataframe("out")
    done.tv.create_instance("out", external=True, copy=True)
    done.tv.write_instance(frame[frame["id"] >= 10], "out")
    assert done.marked() == {row: note for row, note in marks.items() if row >= 10}
    assert done.tv.explain("out", max(marks), "colour").prediction.audit


@pytest.mark.parametrize("agreement", [0.9, None])
def test_a_row_that_keep_old_keeps_stays_marked(job, agreement):
    def build(agreement):
        colour = {**llm(**job.fields(agreement)).fields, "changed_columns": ["colour"]}
        execute(job.tv, "out", index=index_of(keep_old=True), colour=colour)

    build(0.9)
    row, note = min(job.marked().items())
    job.ingest(each for each in range(400) if each != row)
    build(agreement)
    assert job.marked()[row] == note and job.tv.explain("out", row, "colour").state == "predicted"
    job.tv.forget("docs", [next(each for each in range(400) if each not in job.marked())])
    assert not job.marked()


def test_a_score_tells_predicted_cells_from_the_models_and_asks_nothing(done):
    labels = pd.DataFrame({"id": range(400), "colour": [CHOICES[each] for each in TRUTH[:400]]})
    done.tv.ingest("gold", labels, primary_key="id")
    score, predicted = done.tv.score("out", gold="<<gold.colour[self.key]>>"), done.marked()
    assert {cell["key"] for cell in score.cells if cell["predicted"]} == set(predicted)
    assert score.predicted - score.predicted_agreed == len(done.wrong()) == score.total - score.agreed
    assert f"Answered by the model: {len(done.paid)} of {len(done.paid)}" in repr(score)
    assert score.table_cost == pytest.approx(done.first.cost)
    assert list(done.tv.preview("out", rows=20)["colour"]) == list(done.cells().values())[:20]
    assert done.asked() == []


def test_a_sample_that_the_model_answered_beforehand_gives_no_estimate_for_the_column(job):
    labels = pd.DataFrame({"id": range(400), "colour": [CHOICES[each] for each in TRUTH[:400]]})
    job.tv.ingest("gold", labels, primary_key="id")
    job.plan()
    previewed = job.tv.preview("out", sample=40)["id"].tolist()
    process = job.build()
    skewed, fair = (
        job.tv.score("out", gold="<<gold.colour[self.key]>>", sample=40, seed=seed) for seed in (0, 1)
    )
    assert (skewed.predicted, skewed.interval) == (0, None) and "Take a sample with another seed" in repr(
        skewed
    )
    assert fair.predicted and fair.interval and not fair.skewed
    each_call = process.cost / process.computed
    assert (
        skewed.table_cost == pytest.approx(each_call * process.cascades["colour"]["asked"]) == fair.table_cost
    )
    job.tv.confirm("out", previewed, "colour")
    assert job.tv.get_verdicts("out", "colour", sample=40).attrs["interval"] is None
    job.tv.confirm("out", [cell["key"] for cell in fair.cells], "colour")
    assert job.tv.get_verdicts("out", "colour", sample=40, seed=1).attrs["interval"]


def test_a_preview_of_a_draft_asks_the_model_and_its_answers_are_reused(job):
    job.plan()
    assert len(job.tv.preview("out", rows=5)) == 5 and job.asked() == [0, 1, 2, 3, 4]
    assert job.build().reused == 5 and min([*job.asked(), *job.marked()]) == 5


def test_an_export_lists_the_predicted_cells_or_warns(done, tmp_path):
    predicted = done.marked()
    done.tv.export("out", tmp_path / "out.csv", where="id >= 200")
    record = json.loads(next(tmp_path.glob("out*provenance.json")).read_text())
    assert [each["key"] for each in record["predicted"]] == [row for row in predicted if row >= 200]
    assert record["cascades"] == done.first.cascades
    with pytest.warns(TableVaultWarning, match=f"{len(predicted)} cells that a classifier predicted"):
        done.tv.export("out", tmp_path / "bare.csv", provenance=False)
    done.tv.build("reds", rows="out", where="colour = 'red'")
    done.tv.export("reds", tmp_path / "reds", format="huggingface")
    assert "have predicted cells: out.colour" in (tmp_path / "reds" / "README.md").read_text()
    done.tv.build("ids", rows="reds", columns={"text": "<<docs.text[self.key]>>"})
    with pytest.warns(TableVaultWarning, match="rests on cells of out.colour that a classifier predicted"):
        done.tv.export("ids", tmp_path / "ids.csv", provenance=False)
    done.tv.build("apart", rows="select id from out")
    done.tv.export("apart", tmp_path / "apart.csv")
    assert json.loads(next(tmp_path.glob("apart*provenance.json")).read_text())["predicted_sources"] == []
    for kind, told in (
        ("prov", f'"tv:predictedCells": {len(predicted)}'),
        ("openlineage", f"predicted {len(predicted)} cells"),
    ):
        (path,) = done.tv.export("reds", tmp_path / f"{kind}.json", format=kind)
        assert told in path.read_text()


def teammate(done, tmp_path):
    done.tv.push(tmp_path / "remote")
    other = Labelling(TableVault(tmp_path / "other", author="bob", progress=False), done.server)
    other.tv.pull(tmp_path / "remote")
    return other


def test_a_teammate_goes_on_from_the_same_classifier_and_audits(done, tmp_path):
    other = teammate(done, tmp_path)
    other.build(nthreads=2)
    assert (other.asked(), other.marked(), other.tv.verify()) == ([], done.marked(), [])
    assert other.tv.explain("out", min(done.marked()), "colour").prediction.training[0].author == "alice"


def test_rows_that_both_sides_appended_and_predicted_are_joined_at_the_same_confidence(done, tmp_path):
    other = teammate(done, tmp_path)
    for side, rows in ((done, range(400, 700)), (other, range(700, 1000))):
        side.tv.ingest("docs", docs(rows), mode="append")
        side.tv.refresh()
    both = done.marked() | other.marked()
    done.asked()
    done.tv.push()
    other.tv.pull()
    (process_id,) = other.tv.refresh()
    asked, cascade = other.asked(), other.tv.get_process(process_id).cascades["colour"]
    assert other.marked() == {row: note for row, note in both.items() if row not in asked}
    assert set(asked) <= set(both) and min(asked, default=400) >= 400
    assert (cascade["agreement"], cascade["confidence"], len(cascade["walks"])) == (0.9, 0.95, 3)


def test_forget_erases_the_classifier_and_its_cells_and_keeps_other_rows_answers(done, tmp_path):
    other, predicted = teammate(done, tmp_path), sorted(done.marked())
    gone, checked = done.paid[0], predicted.pop()
    done.tv.correct("out", checked, "colour", "blue")
    assert kept_states(done.tv)
    told = done.tv.forget("docs", [gone], dry_run=True)
    assert "its classifier and all its predicted cells are erased" in repr(told) and told.cost > 0
    done.tv.forget("docs", [gone])
    assert sorted(done.marked("failed")) == predicted and list(done.marked("corrected")) == [checked]
    assert not done.marked(instance=done.first.instance_id) and not kept_states(done.tv)
    done.tv.push()
    other.tv.pull()
    assert not kept_states(other.tv) and not other.marked()
    assert not any(b"\xaatrained_on" in each.read_bytes() for each in (tmp_path / "remote/objects").iterdir())
    done.tv.refresh()
    assert set(done.asked()) < set(predicted) and done.marked() and len(done.wrong()) <= 40
    assert done.tv.verify() == [] and other.tv.verify() == []


@pytest.mark.parametrize("is_deleted", [False, True])
def test_forget_reaches_a_classifier_that_learnt_from_a_row_since_removed(done, is_deleted):
    gone = done.tv.explain("out", min(done.marked()), "colour").prediction.training[0].keys[0]
    done.ingest(each for each in range(400) if each != gone)
    done.tv.refresh()
    if is_deleted:
        done.tv.delete_instance("out", done.first.instance_id)
    done.tv.forget("docs", [gone])
    assert not done.marked() and not kept_states(done.tv)


def test_forget_reaches_a_classifier_that_learnt_from_a_row_in_a_run_that_never_finished(done, job):
    gone = done.tv.explain("out", min(done.marked()), "colour").prediction.training[0].keys[0]
    with pytest.raises(BudgetError):
        job.build(options={"max_cost": done.first.cost * 0.7})
    job.ingest(each for each in range(400) if each != gone)
    job.build()
    assert job.marked()
    job.tv.forget("docs", [gone])
    assert not job.marked() and not kept_states(job.tv)


def test_forget_leaves_a_classifier_that_never_had_the_row(job):
    job.build(options={"where": "id > 0"})
    marks = job.marked()
    job.asked()
    job.tv.forget("docs", [0])
    job.tv.refresh()
    assert (job.marked(), job.asked()) == (marks, [])


@pytest.mark.parametrize("ending", ["forget", "delete"])
def test_the_state_of_a_stopped_run_goes_with_its_rows(done, ending):
    with pytest.raises(BudgetError):
        done.build(0.97, options={"max_cost": 0.02, "process_id": "held"})
    done.tv.stop_process("held")
    assert list(done.tv.path.rglob("*.cascade"))
    done.tv.forget("docs", [0]) if ending == "forget" else done.tv.delete_table("out")
    assert not kept_states(done.tv)


def test_a_damaged_state_is_found_by_verify_and_said_before_it_costs_anything(done):
    for path in kept_states(done.tv):
        path.chmod(0o644)
        path.write_bytes(b"nothing")
    assert any('the cascade of builder "colour"' in each for each in done.tv.verify())
    with pytest.warns(TableVaultWarning, match="state of its cascade is damaged"):
        done.build()
    assert done.marked() and set(done.asked()).isdisjoint(done.paid)


def test_gc_keeps_what_a_cascade_needs(done):
    done.tv.gc(unused_calls=True)
    done.build(nthreads=2)
    assert done.asked() == [] and done.tv.explain("out", min(done.marked()), "colour").prediction.training
