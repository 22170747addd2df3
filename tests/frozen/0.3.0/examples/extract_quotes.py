"""Pull the events out of documents of any length, each with a quote that is really there."""

from importlib.resources import files

from tablevault import TableVault, extract

EVENT = {"type": "object", "properties": {"event": {"type": "string"}}, "required": ["event"]}

tv = TableVault("events-vault")
tv.ingest("docs", str(files("tablevault.demo") / "samples"))
events = extract("{text}", schema=EVENT, prompt="Find the events.", model="openai/gpt-6-luna")
tv.build("read", rows="docs", columns={"events": events})
tv.build("events", rows="read", explode="events", spread=True)
print(tv.get_dataframe("events")[["file_name", "event", "quote", "start", "end"]].to_string())
