"""The torch code that the engines and the learner share.

architectures   what is known of a model without its weights, and plugins for unusual ones
devices         the device and the precision
loading         loads a model, and merges trained weights into it
logprobs        the log-probs of given continuations: the way in, for the learner and for judges
tree            the prefix tree, in which tokens that sequences share are computed once
sharing         runs a transformers model on such a tree
head            the output layer, a chunk of logits at a time
products        fast matrix products on the CPU
"""
