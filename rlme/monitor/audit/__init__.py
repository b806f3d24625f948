"""Asks, before training, whether a judge is fit to train on.

`rlme audit` makes the whole audit, and `rlme train` a quick one. For each judge, the steps are:

    audit_set     holds what the judge is tested with: untrained replies, labels, the user's pairs
    calibration   settles the judge's options that were left at `auto`
    examine       measures how the judge orders those replies, and the junk that `probes` makes
    best_of_n     measures how its favourite changes as it picks from more replies
    fitness       decides from those figures whether the judge is fit, and says why
    contest       ranks it among other judges, if there are several

The result is the judge's findings, a dict that is saved as JSON. `findings` lists its keys.
"""
