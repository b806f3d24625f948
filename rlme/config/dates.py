"""Pins the day that chat templates print, so that a run has the same prompts on every later day."""

from datetime import date

from rlme.config.schema import Config


def today() -> str:
    return date.today().isoformat()


def with_date(config: Config) -> Config:
    """The settings with today as `prompt.date`, unless they name a day already."""
    return config.changed({"prompt.date": config.prompt.date or today()})
