"""The torch code that engines and the learner share."""
