"""Looped language models: the Ouro architecture (arXiv 2510.25741), and RLTT's credit (arXiv 2602.10520)."""
