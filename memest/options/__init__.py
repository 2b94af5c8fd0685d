"""The options: one table that defines them, and what is asked of that table."""

from memest.options.settings import Inputs, Settings
from memest.options.table import SETTINGS, TABLE, Options
from memest.options.use import FOR_FILES, honoured_by, ignored_options, refuse, settings_of

__all__ = [
    "FOR_FILES",
    "SETTINGS",
    "TABLE",
    "Inputs",
    "Options",
    "Settings",
    "honoured_by",
    "ignored_options",
    "refuse",
    "settings_of",
]
