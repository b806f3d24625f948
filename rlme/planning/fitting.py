"""Places a command's workers, sizes them for their cards, and refuses what clearly cannot fit.

Every command that loads a model comes through `fit_workers`. The parts are:

    model_size   the dimensions of a model, read from its config
    memory       the memory that one worker needs
    sizing       the numbers that make the workers of one card fit on it
    remedies     the changes that would make them fit, where no numbers do
"""

from collections.abc import Callable
from dataclasses import replace

from rlme.cluster.placement import Placement
from rlme.core import UserError
from rlme.planning.workload import Workload


def fit_workers(workload: Workload, warn: Callable[[str], None], dry_run: bool = False) -> Placement:
    """Return the placement, with numbers in each job's config for the sizes that are `auto`.

    Without a card there is nothing to size, and `auto` keeps its meaning for a CPU.
    A dry run is only warned, so that it can go on to show what does not fit.
    """
    placement = workload.place()
    if not placement.devices[0].memory:
        return placement

    # These import transformers' models, which is slow.
    from rlme.planning.model_size import model_sizes
    from rlme.planning.remedies import describe_remedies
    from rlme.planning.sizing import CardSizer

    sizes = model_sizes(placement.jobs)
    sizers = [CardSizer(device, sizes, workload.prompt_tokens) for device in placement.devices]
    shortfalls = [shortfall for sizer in sizers if (shortfall := sizer.shortfall())]
    if shortfalls:
        worst = max(shortfalls, key=lambda shortfall: (shortfall.is_refused, shortfall.needed))
        message = f"{worst.describe()} {describe_remedies(workload, sizes)}"
        if worst.is_refused:
            message += f" To try it as it is, give {' and '.join(worst.overrides)} a number."
        if worst.is_refused and not dry_run:
            raise UserError(message)
        warn(message)

    for doubt in dict.fromkeys(doubt for sizer in sizers for doubt in sizer.doubts()):
        warn(doubt)
    return replace(placement, devices=[sizer.sized_device() for sizer in sizers])
