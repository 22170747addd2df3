"""Run BARGAIN on the predictions in `task.json`, which are listed surest first."""

import json
from pathlib import Path

from BARGAIN import BARGAIN_A, Oracle, Proxy

task = json.loads(Path("task.json").read_text())


class Classifier(Proxy):
    def proxy_func(self, row):
        return task["predicted"][row], -float(row)  # BARGAIN uses only the order of the scores


class Model(Oracle):
    def oracle_func(self, row, predicted):
        return predicted == task["answers"][row], task["answers"][row]


outcomes = []
for seed in task["seeds"]:
    proxy, oracle = Classifier(verbose=False, max_workers=1), Model(verbose=False, max_workers=1)
    method = BARGAIN_A(proxy, oracle, task["target"], task["delta"], verbose=False, seed=seed)
    labels, was_asked = method.process(list(range(len(task["answers"]))), True)
    wrong = sum(label != answer for label, answer in zip(labels, task["answers"], strict=True))
    outcomes.append({"asked": sum(was_asked), "wrong": wrong})
Path("result.json").write_text(json.dumps(outcomes))
