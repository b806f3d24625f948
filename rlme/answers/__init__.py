"""Finds a text's final answer, without looking at any label."""

from rlme.answers.final import final_answer, reference_answer

__all__ = ["final_answer", "reference_answer"]
