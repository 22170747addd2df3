"""Sample four answers to each question, judge them, and export the best as chat JSONL."""

import pandas as pd

from tablevault import TableVault, llm

MODEL = "openai/gpt-6-luna"

tv = TableVault("chat-vault")
questions = pd.DataFrame({"id": [1, 2], "question": ["Why is the sky blue?", "What is a prime number?"]})
tv.ingest("questions", questions, primary_key="id")
answer = llm("{question}", model=MODEL)
grade = llm("Grade this answer to {question}\n\n{answer}", model=MODEL, choices=[1, 2, 3])
tv.build("answers", rows="questions", samples=4, columns={"answer": answer, "grade": grade})
BEST = """
    select id, sample, [{role: 'user', content: question}, {role: 'assistant', content: answer}] as messages
    from answers join questions using (id)
    qualify row_number() over (partition by id order by grade desc) = 1"""
tv.build("best", rows=BEST, primary_key="id")
tv.export("best", "train.jsonl", columns=["messages"], provenance=False)
