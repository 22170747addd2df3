"""Sum up all the documents in one text, though they do not fit in one request."""

from importlib.resources import files

from tablevault import TableVault, summarise

tv = TableVault("summary-vault")
tv.ingest("docs", str(files("tablevault.demo") / "samples"))
summary = summarise("{texts}", prompt="What is in these?", model="openai/gpt-6-luna", max_input_tokens=800)
rows = "select 'all' as shelf, list(text order by file_name) as texts from docs"
tv.build("overview", rows=rows, primary_key="shelf", columns={"summary": summary}, execute=False)
print(tv.plan("overview"))
tv.execute_instance("overview")
print(tv["overview"].summary[0])
