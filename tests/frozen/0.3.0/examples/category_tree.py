"""Sort documents down a tree of categories. One operation creates a child table for each node."""

from importlib.resources import files

import pandas as pd

from tablevault import TableVault, current_vault, llm

TREE = pd.DataFrame(
    {
        "node": ["all", "fiction", "nonfiction"],
        "parent": [None, "all", "all"],
        "branches": [["fiction", "nonfiction"], ["animals", "people"], ["history", "politics"]],
    }
)


def sort_node(node, parent, branches):
    """Classify the documents that the parent node sent here. Gives how many there were."""
    vault = current_vault()
    if parent is None:
        members = vault.get_dataframe("docs", columns=["file_name"])
    else:
        above = vault.get_dataframe(f"sorted-{parent}")
        members = above.loc[above["branch"] == node, ["file_name"]]
    vault.ingest(f"members-{node}", members, primary_key="file_name")
    branch = llm("Which fits best?\n\n{docs.text}", model="openai/gpt-6-luna", choices=branches)
    vault.build(f"sorted-{node}", rows=f"members-{node}", columns={"branch": branch})
    return len(members)


tv = TableVault("tree-vault")
tv.ingest("docs", str(files("tablevault.demo") / "samples"))
tv.ingest("categories", TREE, primary_key="node")
# One call at a time, in the rows' order, so each node finds its parent's table.
process_id = tv.build("tree", rows="categories", columns={"documents": sort_node}, max_cost=0.10)

print(tv["tree"])
print(tv.sql("""select kind, "table" from _operations where parent = ?""", parameters=[process_id]))
print(tv.get_process(process_id))
