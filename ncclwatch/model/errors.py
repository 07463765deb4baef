"""Errors about the evidence. Each message is one line, with the cause and the remedy."""


class EvidenceError(Exception):
    """The input cannot be analyzed."""


class NotATraceError(EvidenceError):
    """The file was not written by ncclwatch."""


class NewerTraceError(EvidenceError):
    """The file was written by a later release."""


class DamagedTraceError(EvidenceError):
    """The file is ours, but it is cut short or corrupt."""
