"""Let a small classifier label the easy rows, while random audits bound its disagreement with a model.

This package is the method alone: it makes no call and touches no file. Start at `steps.advance`.
"""
