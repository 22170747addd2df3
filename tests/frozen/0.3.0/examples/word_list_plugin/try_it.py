from importlib.resources import files

from tablevault import TableVault

tv = TableVault("plugin-vault")
tv.ingest("docs", str(files("tablevault.demo") / "samples"))
animals = {"builder_type": "WordListBuilder", "text": "<<docs.text[self.key]>>", "words": ["fox", "wolf"]}
tv.build("mentions", rows="docs", columns={"animals": animals})
print(tv.resolve('<<mentions.animals[file_name::"the-fox-who-sold-the-moon.txt"]>>'))
