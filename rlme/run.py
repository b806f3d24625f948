"""The public `rlme.Run`: a run folder that can also draw its curves."""

from pathlib import Path

from rlme.store.folder import RunFolder


class Run(RunFolder):
    """A run's settings, logs and verdict, whether or not it has finished.

    `RunFolder` describes the properties. In a notebook, a run shows its verdict and its curves.

        run = rlme.Run("runs/apology")
        rewards = [line["reward"] for line in run.metrics]
        run.plot("apology.png")
    """

    def plot(self, out: str | Path | None = None) -> Path:
        """Draw the curves, by default to curves.png in the folder, and return the picture's path."""
        from rlme.reporting.plots import plot_runs  # matplotlib is slow to import

        return plot_runs([self], Path(out or self.path / "curves.png"))

    def _repr_html_(self) -> str:
        from rlme.reporting.html.page import render_for_notebook

        return render_for_notebook(self)
