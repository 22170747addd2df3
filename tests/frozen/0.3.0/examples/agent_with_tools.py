"""Let a model look orders up before it answers. Each turn and each tool call is recorded."""

import pandas as pd

from tablevault import TableVault, ask

ORDERS = {17: "lost in the post", 18: "delivered on Monday"}


def look_up(order: int) -> str:
    """Give the state of an order."""
    return ORDERS[order]


def reply(text):
    return ask(f"Answer this customer:\n\n{text}", model="openai/gpt-6-luna", tools=[look_up], max_turns=5)


tv = TableVault("agent-vault")
tv.ingest("tickets", pd.DataFrame({"id": [1], "text": ["Where is order 17?"]}), primary_key="id")
tv.build("replies", rows="tickets", columns={"reply": reply}, max_cost=0.50)
print(tv.explain("replies", 1, "reply"))
