"""The exceptions that spillfs adds. Other failures are the usual subclasses of OSError."""


class Retry(OSError):
    """No room now: release what you hold and try again."""


class SplitAndRetry(OSError):
    """It can never fit: ask for less."""
