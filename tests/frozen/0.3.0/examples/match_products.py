"""Match two product lists: find candidates cheaply, have a model judge each pair, and cluster the matches."""

import pandas as pd

from tablevault import TableVault, call, llm

tv = TableVault("products-vault")
lists = {
    "ours": ["Acme kettle K2", "Bolt drill 18V"],
    "theirs": ["BOLT 18 V drill", "K2 kettle", "Desk lamp"],
}
for table, names in lists.items():
    tv.ingest(table, pd.DataFrame({"name": names}), primary_key="name")
near = call("matching.similar", query="<<self.key>>", texts="<<theirs.name>>", values="<<theirs.name>>", k=2)
tv.build("near", rows="ours", columns={"other": near})
same = llm("Is this one product?\n{name}\n{other}", model="openai/gpt-6-luna", choices=[True, False])
tv.build("pairs", rows="near", explode="other", primary_key=["name", "other"], columns={"same": same})
tv.build("matches", rows="pairs", where="same")
clusters = call("matching.clusters", left="<<matches.name>>", right="<<matches.other>>")
tv.build("products", rows=clusters, primary_key="item")
print(tv["products"])
