"""Runs the models on workers: in this process, in a child process, or on Ray.

Every Ray call is in this package. A run passes through it in this order:

    hardware        finds the machines and GPUs
    head_start      starts the learner's process while the run is planned
    placement       decides which worker goes where
    startup         starts the workers, by way of `private_ray` and `reserving`
    engine_pool     samples and scores on the engines, at every step
    learner_pool    updates the weights and sends them to the engines, at every step

The pools call each model through a `worker.Worker`. It lives on one of the `hosts`, and `files`
carries folders to it where that is on another machine. `heap` tunes the memory of its process.
"""
