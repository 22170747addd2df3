"""What `improve` gains with a real model on Banking77, beside two random examples of each topic.

python benchmarks/improve.py banking77.csv.gz VAULT 0 1 2    # 0 1 2 are seeds

The file has the columns text and label. A seed takes about eight minutes on one core.
"""

import sys

import pandas as pd

from tablevault import TableVault, llm

MODEL, QUESTION = "local/HuggingFaceTB/SmolLM2-360M-Instruct", "Which topic is this message about?\n\n"

data = pd.read_csv(sys.argv[1]).drop_duplicates("text")
topics = sorted(data["label"].drop_duplicates().sample(8, random_state=0))
data = data[data["label"].isin(topics)].sample(150, random_state=0).reset_index(names="id")
tv = TableVault(sys.argv[2], "benchmark")
tv.ingest("bank", data, primary_key="id")


def draft(version, **fields):
    topic = llm(QUESTION + "{text}", model=MODEL, choices=topics, **fields)
    tv.build("topics", rows="bank", columns={"topic": topic}, version=version, execute=version == "base")


draft("base")
print(topics, flush=True)
for seed in map(int, sys.argv[3:]):
    score = tv.improve("topics", "topic", gold="{label}", seed=seed)
    is_unseen = data["id"].isin([cell["key"] for cell in score.cells])
    print(f"seed {seed}: {score.against_agreement:.0%} before, {score.agreement:.0%} after", flush=True)
    print(f"  {score.total} rows, p = {score.p_value:.2g}, {score.computed} calls. {score.notes[-1]}")
    shots = data[~is_unseen].sample(frac=1, random_state=seed).groupby("label").head(2)
    draft("random", examples=[{"input": QUESTION + e.text, "output": e.label} for e in shots.itertuples()])
    tv.ingest("unseen", data.assign(label=data["label"].where(is_unseen)), primary_key="id")
    print(
        f"  random examples: {tv.score('topics', 'random', gold='{unseen.label}').agreement:.0%}", flush=True
    )
