"""Label each week's tickets with their themes, and look for themes again when "other" grows."""

import pandas as pd

from tablevault import TableVault, llm, themes

tv, MODEL = TableVault("themes-vault"), "openai/gpt-6-luna"
found = themes("<<tickets.text>>", model=MODEL)
theme = llm("<<themes.{name, description}>>\n\nWhich theme?\n{text}", model=MODEL, choices="<<themes.name>>")
for week, texts in enumerate([["My card was declined.", "I lost my card."], ["Where is my parcel?"]], 1):
    tv.ingest("tickets", pd.DataFrame({"text": texts, "week": week}), primary_key="text", mode="append")
    tv.build("themes", rows=found)  # after week 1 the themes stay, so only new tickets cost calls
    tv.build("labels", rows="tickets", columns={"week": "{week}", "theme": theme})
    shares = tv.sql("select week, avg((theme = 'other')::int) as other from labels group by 1 order by 1")
    print(shares)
    if shares.other.iloc[-1] > 0.2:
        tv.build("themes", rows=found, force_execute=True)
        tv.refresh()
