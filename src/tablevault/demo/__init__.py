"""The demo: the papers' case study, with no API key. The texts in `samples/` are model-written."""
