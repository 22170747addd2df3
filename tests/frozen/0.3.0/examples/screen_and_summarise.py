"""Screen with a cheap question, extract records from what is left, join them, and sum up by group."""

from importlib.resources import files

from tablevault import TableVault, llm

MODEL = "openai/gpt-6-luna"
CLAIM = {"type": "object", "properties": {"claim": {"type": "string"}}, "required": ["claim"]}

tv = TableVault("claims-vault")
tv.ingest("docs", str(files("tablevault.demo") / "samples"))
topic = llm("What is this about?\n\n{text}", model=MODEL, choices=["history", "politics", "fiction"])
tv.build("screen", rows="docs", columns={"topic": topic, "length": lambda text: len(text)})
claims = llm("List its claims.\n\n{docs.text}", model=MODEL, schema={"type": "array", "items": CLAIM})
tv.build("kept", rows="screen", where="topic != 'fiction' and length > 100", columns={"claims": claims})
tv.build("claims", rows="kept", explode="claims", spread=True)
query = "select topic, list(claim) as claims from claims join screen using (file_name) group by topic"
tv.build("by_topic", rows=query, columns={"summary": llm("Sum up:\n{claims}", model=MODEL)})
print(tv.explain("by_topic", tv["by_topic"]["topic"][0], "summary"))
