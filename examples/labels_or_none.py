"""See how near a judge comes to real labels on the built-in task: python examples/labels_or_none.py"""

import rlme

summary = rlme.compare(["rlvr", "rlme", "format_only"], setup="small", seeds=2, steps=30)
for recipe in summary["recipes"]:
    print(recipe["label"], recipe["accuracy"])
