"""Screen with a cheap question, extract records from what is left, join them, and sum up by group."""

from importlib.resources import files

from tablevault import TableVault, call, llm

MODEL, TEXT = "openai/gpt-6-luna", "<<docs.text[self.key]>>"
CLAIM = {"type": "object", "properties": {"claim": {"type": "string"}}, "required": ["claim"]}

tv = TableVault("claims-vault")
tv.ingest("docs", str(files("tablevault.demo") / "samples"))
topic = llm(f"What is this about?\n\n{TEXT}", model=MODEL, choices=["history", "politics", "fiction"])
tv.build("screen", rows="docs", columns={"topic": topic, "length": call(len, obj=TEXT)})
claims = llm(f"List its claims.\n\n{TEXT}", model=MODEL, schema={"type": "array", "items": CLAIM})
tv.build("kept", rows="screen", where="topic != 'fiction' and length > 100", columns={"claims": claims})
tv.build("claims", rows="kept", explode="claims", spread=True)
query = "select topic, list(claim) as claims from claims join screen using (file_name) group by topic"
tv.build("by_topic", rows=query, columns={"summary": llm("Sum up:\n<<self.claims[index]>>", model=MODEL)})
print(tv.explain("by_topic", tv.get_dataframe("by_topic")["topic"][0], "summary"))
