"""The torch code that the engines and the learner share.

architectures   what is known of a model without its weights, and plugins for unusual ones
devices         the device and the precision
loading         loads a model, and merges trained weights into it
logprobs        the log-probs of given continuations: the way in, for the learner and for judges
paths           tries which shortcuts a model allows
tree            the prefix tree, in which tokens that sequences share are computed once
sharing         runs a transformers model on such a tree
attention       sliding windows, soft caps and sinks
head            the output layer, a chunk of logits at a time
products        matrix products that are faster or more precise than torch's
"""
