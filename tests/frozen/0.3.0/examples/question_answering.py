"""Answer questions from the nearest chunks of some documents."""

from importlib.resources import files

import pandas as pd

from tablevault import TableVault, call, embed, llm

EMBEDDINGS = "openai/text-embedding-3-small"
QUESTIONS = ["When did the liner Titanic sink?", "What did the fox sell to the wolf?"]

tv = TableVault("questions-vault")
tv.ingest("docs", str(files("tablevault.demo") / "samples"))
split = call("documents.split_text", size=200)
tv.build("pieces", rows="docs", columns={"chunk": split})

# With a shared cache, a chunk that only moves within its document is not embedded again.
vector = embed("{chunk}", model=EMBEDDINGS, cache="shared")
tv.build("chunks", rows="pieces", explode="chunk", columns={"vector": vector})

tv.ingest("questions", pd.DataFrame({"question": QUESTIONS}), primary_key="question")
columns = {
    "vector": embed("{question}", model=EMBEDDINGS),
    "context": call(
        "vectors.nearest",
        query="<<self.vector[index]>>",
        vectors="<<chunks.vector>>",
        values="<<chunks.chunk>>",
        k=3,
    ),
    "answer": llm("Answer from these passages.\n\n{context}\n\n{question}", model="openai/gpt-6-luna"),
}
tv.build("answers", rows="questions", columns=columns, max_cost=0.10)
for row in tv["answers"].itertuples():
    print(f"{row.question}\n  best passage: {row.context[0]!r}\n  answer: {row.answer!r}")
