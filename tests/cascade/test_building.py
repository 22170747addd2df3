"""A cascade through the public API: what it asks, what it says, and what a change costs."""

import json
import subprocess
import sys
import threading

import numpy as np
import pytest
from cascade.labelling import CHOICES, FEATURES, PROMPT, TRUTH, docs, row_of, truthfully
from model_server import Error, vector_of
from support import wait_until

from tablevault import BudgetError, BuilderError, ExecutionError, TableVaultError, TableVaultWarning, llm


def test_each_row_is_asked_once_or_marked_as_predicted(done):
    predicted, process = done.marked(), done.first
    assert sorted([*predicted, *done.paid]) == list(range(400)) and len(predicted) > 200
    assert set(done.wrong()) <= set(predicted) and len(done.wrong()) <= 40
    assert (process.computed, process.reused, process.total) == (len(done.paid), 0, len(done.paid))
    assert done.tv.sql("select count(*) from _calls where builder = 'colour'").iloc[0, 0] == len(done.paid)
    assert done.tv.sql("select predicted from _instances where \"table\" = 'out'").iloc[0, 0] == len(
        predicted
    )
    assert done.tv.verify() == [] and not list((done.tv.path / "metadata" / "calls").glob("*.cascade"))


def test_the_summary_gives_the_saving_the_guarantee_and_the_audits_by_label(done):
    process, asked = done.first, len(done.paid)
    cascade, saved = process.cascades["colour"], process.cost / asked * (400 - asked)
    assert f"{asked} of 400 rows asked; ${saved:.2f} saved" in process.summary()
    assert "agrees with the model on at least 90% of rows, with 95% confidence" in process.summary()
    (walk,) = cascade["walks"]
    assert [each["label"] for each in cascade["labels"]] == CHOICES
    assert sum(each["audits"] for each in cascade["labels"]) == walk["audits"] > 0
    assert f"{walk['disagreements']} of {walk['audits']} audits disagreed" in process.summary()
    json.dumps(process.to_dict())


def test_a_label_rarer_than_the_disagreement_allowed_is_warned_of(job):
    with pytest.warns(TableVaultWarning, match='1 label rarer than the disagreement allowed: "mauve"'):
        process = job.build(choices=[*CHOICES, "mauve"])
    assert [each["rare"] for each in process.cascades["colour"]["labels"]] == [False, False, False, True]


def test_a_small_table_goes_to_the_model_and_says_so_with_no_extra(job, monkeypatch):
    for name in ("classifier", "steps", "running"):
        monkeypatch.setattr(f"tablevault.engine.cascade.{name}.load_libraries", None)
    job.ingest(range(30))
    assert "too few rows for the cascade to gain" in repr(job.plan(cascade={"agreement": 0.9}))
    summary = job.build(cascade={"agreement": 0.9}).summary()
    assert "30 of 30 rows asked: too few rows for a cascade to gain" in summary
    assert job.asked() == list(range(30)) and not job.marked()


def test_a_table_with_no_rows_is_built(job):
    assert job.build(options={"where": "id < 0"}).rows == 0


def test_an_unchanged_rerun_makes_no_call_and_no_instance(done):
    again = done.build()
    assert again.instance_id == done.first.instance_id and again.notes[0] == done.first.notes[0]
    assert (again.reused, done.asked()) == (len(done.paid), [])
    assert done.plan().calls == 0


@pytest.mark.parametrize("change", ["threads", "renamed", "key as text", "reversed", "version", "lowered"])
def test_a_change_that_alters_no_question_is_free_and_keeps_each_prediction(done, change):
    before, marks, column = done.cells(), done.marked(), "hue" if change == "renamed" else "colour"
    if change in ("key as text", "reversed"):
        done.ingest(docs(range(400)).astype({"id": str}) if change == "key as text" else range(399, -1, -1))
    options = {"version": "other"} if change == "version" else {}
    done.build(
        0.8 if change == "lowered" else 0.9, column, options, nthreads=None if change == "renamed" else 3
    )
    assert (done.asked(), done.cells(column=column), done.marked()) == ([], before, marks)


def test_the_same_seed_gives_the_same_cells_in_another_vault(done, job):
    job.build()
    assert (job.asked(), job.marked()) == (done.paid, done.marked())


def test_removing_the_cascade_pays_for_just_the_predicted_rows(done):
    predicted, plan = sorted(done.marked()), done.plan(None)
    assert plan.calls == len(predicted) and "its cascade was removed" in repr(plan)
    done.build(None)
    assert (done.asked(), done.marked(), done.wrong()) == (predicted, {}, [])
    assert "400 of 400 rows asked" in done.build().summary() and done.asked() == []


def test_raising_the_agreement_audits_anew_and_pays_only_for_rows_with_no_answer(done):
    before, plan = done.marked(), done.plan(0.95)
    process, asked = done.build(0.95), done.asked()
    assert plan.fewest_calls <= len(asked) < plan.calls == len(before) and set(asked) <= set(before)
    assert "at least 95% of rows, with 95% confidence" in process.summary() and len(done.wrong()) <= 20


def test_lowering_the_agreement_again_after_a_pause_returns_to_the_finished_audit(done):
    before = done.marked()
    with pytest.raises(BudgetError):
        done.build(0.97, options={"max_cost": 0.02})
    paid = done.asked()
    done.build()
    assert done.asked() == [] and done.marked() == {
        row: note for row, note in before.items() if row not in paid
    }


@pytest.mark.parametrize(
    "change", [{"prompt": f"Say: {PROMPT}"}, {"model": "openai/other"}, {"system": "Be brief."}]
)
def test_a_new_prompt_or_model_starts_afresh_and_a_return_is_free(done, change):
    before = done.cells(), done.marked()
    done.server.answer = lambda request: {"answer": CHOICES[(TRUTH[row_of(request)] + 1) % 3]}
    process = done.build(**change)
    assert process.reused == 0 and len(done.wrong()) >= 360 and len(done.marked()) > 200
    training = done.tv.explain("out", min(done.marked()), "colour").prediction.training
    assert [each.process_id for each in training] == [process.id]
    done.asked()
    done.build()
    assert (done.asked(), (done.cells(), done.marked())) == ([], before)


@pytest.mark.filterwarnings("error::tablevault.TableVaultWarning")
def test_appended_rows_go_on_with_the_audit_and_keep_the_confidence(done):
    cells, marks = done.cells(), done.marked()
    done.ingest(range(800))
    plan = done.tv.plan("out")
    (process_id,), asked = done.tv.refresh(), done.asked()
    assert cells.items() < done.cells().items() and marks.items() < done.marked().items()
    assert min(asked) >= 400 and plan.fewest_calls <= len(asked) < plan.calls == 400
    process = done.tv.get_process(process_id)
    assert len(process.cascades["colour"]["walks"]) == 2 and len(done.wrong()) <= 80
    assert "at least 90% of rows, with 95% confidence" in process.summary()
    lowered = done.build(0.8).cascades["colour"]
    assert (done.asked(), lowered["agreement"], lowered["confidence"]) == ([], 0.8, 0.95)


def test_an_edited_row_is_asked_and_no_other_changes(done):
    marks, frame = done.marked(), docs(range(400))
    row = min(marks)
    frame.loc[row, "text"] += " again"
    done.ingest(frame)
    done.tv.refresh()
    del marks[row]
    assert (done.asked(), done.marked()) == ([row], marks)


@pytest.mark.filterwarnings("error::tablevault.TableVaultWarning")
@pytest.mark.parametrize("left", [340, 200])
def test_removing_rows_asks_what_the_guarantee_then_needs(done, left):
    predicted = done.marked()
    done.ingest(range(left))
    plan, (process_id,), asked = done.tv.plan("out"), done.tv.refresh(), done.asked()
    assert plan.fewest_calls <= len(asked) <= plan.calls and set(asked) <= set(predicted)
    cascade = done.tv.get_process(process_id).cascades["colour"]
    assert cascade["agreement"] >= 0.9 and cascade["confidence"] >= 0.95 and len(done.wrong()) <= left / 10


def test_another_version_with_fewer_rows_is_audited_for_itself(done):
    process = done.build(options={"version": "half", "where": "id < 200"})
    assert process.cascades["colour"]["agreement"] >= 0.9 and done.asked()


def test_answers_and_corrections_on_record_train_it_for_free(job):
    job.build(None, options={"where": "id < 100"})
    job.tv.correct("out", 3, "colour", "blue")
    job.asked()
    job.build()
    assert min(job.asked()) >= 100 and job.cells()[3] == "blue" and 3 in job.marked("corrected")
    training = job.tv.explain("out", min(job.marked()), "colour").prediction.training
    assert sorted(training[0].keys) == list(range(100))


@pytest.mark.parametrize("way_on", ["resume", "build again", "stop, then build"])
def test_a_pause_at_max_cost_goes_on_with_the_same_audits(done, job, way_on):
    cap = done.first.cost * 0.7
    with pytest.raises(BudgetError):
        job.build(options={"max_cost": cap, "process_id": "held"})
    assert 0 < len(job.tv.get_dataframe("out", process_id="held")["colour"].dropna()) < len(done.paid)
    if way_on == "resume":
        job.tv.resume_process("held", max_cost=100)
    else:
        if way_on != "build again":
            job.tv.stop_process("held", materialize=True)
        job.build()
    assert (job.asked(), job.marked()) == (done.paid, done.marked())


_CHILD = """
import json, sys
from tablevault import TableVault, llm
columns = {"colour": llm(**json.loads(sys.argv[2]))}
TableVault(sys.argv[1], author="alice").build("out", rows="docs", columns=columns, process_id="held")
"""


def test_a_kill_among_the_audits_resumes_with_the_same_audits(done, job):
    (walk,), killed = done.first.cascades["colour"]["walks"], threading.Event()
    fatal = walk["trained_on"] + walk["audits"] // 2

    def answer(request):
        if len(job.server.requests) == fatal:
            killed.wait(60)
        return truthfully(request)

    job.server.answer = answer
    child = subprocess.Popen([sys.executable, "-c", _CHILD, job.tv.path, json.dumps(job.fields(nthreads=1))])
    wait_until(lambda: len(job.server.requests) == fatal)
    child.kill()
    child.wait()
    job.server.requests.pop()  # it was in flight
    job.server.answer = truthfully
    killed.set()
    job.tv.resume_process("held")
    assert (job.asked(), job.marked()) == (done.paid, done.marked())


def test_a_failed_audit_is_a_disagreement(done, job):
    (walk,) = done.first.cascades["colour"]["walks"]
    trained = set(done.tv.explain("out", min(done.marked()), "colour").prediction.training[0].keys)
    failing = set(sorted(set(done.paid) - trained)[1::2])
    job.server.answer = lambda request: (
        Error(400, f"No {row_of(request)}.") if row_of(request) in failing else truthfully(request)
    )
    process = job.build(options={"on_error": "continue"})
    (now,) = process.cascades["colour"]["walks"]
    assert now["disagreements"] >= now["unanswered"] > 0 and now["predicted"] < walk["predicted"]
    assert set(job.marked("failed")) == failing and process.failed == len(failing)
    assert f"counting {now['unanswered']} that failed" in process.summary()
    assert process.cascades["colour"]["agreement"] == (400 - min(40, now["predicted"]) - len(failing)) / 400
    assert f"counting {len(failing)} failed rows as disagreeing" in process.summary()
    job.asked()
    job.server.answer = truthfully
    job.tv.refresh()
    assert job.asked() == sorted(failing) and not job.marked("failed")


def test_a_row_that_failed_is_asked_again_and_never_predicted(job):
    job.server.answer = lambda request: (
        Error(400, f"No {row_of(request)}.") if row_of(request) % 4 == 0 else truthfully(request)
    )
    job.build(options={"on_error": "continue"})
    failed, _ = sorted(job.marked("failed")), job.asked()
    trained = job.tv.explain("out", min(job.marked()), "colour").prediction.trained_on
    job.server.answer = truthfully
    (process_id,) = job.tv.refresh()
    assert job.asked() == failed and trained % 20  # rounds have 20 rows, so some of theirs failed
    assert len(job.tv.get_process(process_id).cascades["colour"]["walks"]) == 1


def test_a_risk_given_as_the_confidence_is_pointed_out(done, job):
    cascade = {"agreement": 0.9, "confidence": 0.05, "features": FEATURES}
    assert "confidence is only 0.05" in repr(job.plan(cascade=cascade))
    with pytest.warns(TableVaultWarning, match="confidence is only 0.05"):
        done.build(cascade=cascade)


def test_force_execute_asks_and_trains_again(done):
    done.server.answer = lambda request: {"answer": CHOICES[(TRUTH[row_of(request)] + 1) % 3]}
    assert done.build(options={"force_execute": True}).reused == 0
    assert len(done.wrong()) >= 360 and done.marked()


def test_a_plan_gives_the_range_and_makes_no_call(done, job):
    plan = job.plan()
    assert job.asked() == [] and plan.calls == 400 and plan.bound == "at most"
    assert 0 < plan.fewest_calls <= len(done.paid)
    assert plan.least_cost == pytest.approx(plan.cost * plan.fewest_calls / 400)
    assert f"{plan.fewest_calls} to 400 calls to make, 0 reused, about ${plan.least_cost:.2f} to $" in repr(
        plan
    )
    assert plan.to_dict()["builders"][0]["least_cost"] == plan.least_cost


def test_rows_that_when_leaves_null_or_that_have_no_features_are_never_predicted(job):
    frame = docs(range(400)).assign(keep=np.arange(400) >= 20)
    frame.loc[20:24, "vector"] = None
    job.ingest(frame)
    with pytest.warns(TableVaultWarning, match="features are null, failed or missing in 5 rows"):
        process = job.build(when="<<docs.keep[self.key]>>")
    assert job.asked()[:5] == [20, 21, 22, 23, 24] and min(job.marked()) > 24
    assert (
        job.tv.get_dataframe("out")["colour"].isna().sum() == 20 and "of 380 rows asked" in process.summary()
    )


def test_rows_that_share_a_call_are_paid_for_once(job):
    job.ingest(docs([*range(300), *range(300)]).assign(id=range(600)))
    process = job.build(cache="shared")
    asked, marked = job.asked(), job.marked()
    assert sorted({row % 300 for row in range(600) if row not in marked}) == asked and marked
    assert (process.computed, process.reused) == (len(asked), len(asked))


def test_each_round_can_be_a_providers_batch(done, job):
    process = job.build(provider_batch=True)
    assert process.computed == len(done.paid) and job.marked() == done.marked()


def test_by_default_it_embeds_the_rows_own_text_in_the_prompt(job, monkeypatch):
    seen = []

    def encode(self, text):
        seen.append(text)
        return np.array(vector_of(text), np.float32), 1

    monkeypatch.setattr("tablevault.models.local.Encoder.load", lambda self: None)
    monkeypatch.setattr("tablevault.models.local.Encoder.encode", encode)
    frame = docs(range(400))
    frame["text"] += [f" {CHOICES[each]}" for each in TRUTH[:400]]
    job.ingest(frame)
    job.build(cascade={"agreement": 0.9})
    assert sorted(seen) == sorted(frame["text"]) and len(job.marked()) > 250


def test_a_missing_extra_or_model_is_reported_before_any_call(job, monkeypatch, tmp_path):
    constants = pytest.importorskip("huggingface_hub.constants")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    with pytest.raises(ExecutionError, match=r"Hugging Face failed.*name it in features"):
        job.build(cascade={"agreement": 0.9})
    from tablevault.engine.cascade.classifier import load_libraries

    load_libraries.cache_clear()
    monkeypatch.setitem(sys.modules, "sklearn.linear_model", None)
    with pytest.raises(TableVaultError, match='needs the extra "cascade"'):
        job.build()
    assert job.asked() == []


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"cascade": 0.95}, "it is a mapping, such as {agreement: 0.95}"),
        ({"cascade": {}}, "it needs agreement"),
        ({"cascade": {"agreement": 95}}, "above 0 and below 1, such as 0.95, and not 95"),
        ({"cascade": {"agreement": 1.0}}, "For all rows, leave the cascade out"),
        ({"cascade": {"agreemnt": 0.9}}, 'Did you mean "agreement"'),
        ({"cascade": {"agreement": 0.9, "seed": "x"}}, "seed is a whole number"),
        ({"cascade": {"agreement": 0.9, "features": "text"}}, "is the same for all rows"),
        ({"cascade": {"agreement": 0.9, "features": "<<docs.id[self.key]>>"}}, "but row 0 has 0"),
        ({"cascade": {"agreement": 0.9, "features": "<<docs.txt[self.key]>>"}}, 'no column "txt"'),
        ({"cascade": {"agreement": 0.9}, "prompt": "A colour?"}, "this prompt has none"),
        ({"choices": None}, "a cascade needs choices"),
        ({"cache": "never"}, "cannot have cache: never"),
        ({"prompt": "<<self.colour[index::0:self.index]>>"}, "which a cascade cannot do"),
    ],
)
def test_a_slip_is_refused_with_its_line_before_any_call(job, fields, message):
    with pytest.raises(TableVaultError, match=r"colour.yaml, line \d+") as caught:
        job.build(**fields)
    assert message in str(caught.value) and job.asked() == []


def test_vectors_of_two_lengths_are_refused(job):
    frame = docs(range(400))
    frame.at[7, "vector"] = np.ones(2, np.float32)
    job.ingest(frame)
    with pytest.raises(BuilderError, match="vectors of one length"):
        job.build()


def test_the_agreement_may_be_a_reference_and_features_another_column(done):
    done.tv.ingest("terms", docs([0]).assign(share=0.9)[["id", "share"]], primary_key="id")
    cascade = {"agreement": "<<terms.share[id::0]>>", "features": "<<self.v[index]>>"}
    done.tv.build("out", rows="docs", columns={"colour": llm(**done.fields(cascade=cascade)), "v": FEATURES})
    cell = done.tv.explain("out", min(done.marked()), "colour")
    assert [each.table for each in cell.settings["cascade"].inputs] == ["terms"]
    assert ("cascade.features", "v") in [(each.field, each.column) for each in cell.inputs]
