"""The verdict as one JSON object, with nothing folded or left out."""

import json
from dataclasses import asdict, fields

from ncclwatch.model.verdict import Finding, Verdict


def render_json(verdict: Verdict) -> str:
    evidence = [
        _fields(finding, Finding, but="call") | {"stack": [f._asdict() for f in finding.stack]}
        for finding in verdict.evidence
    ]
    plain = {
        "evidence": evidence,
        "stall": verdict.stall and asdict(verdict.stall),
        "path": verdict.path and str(verdict.path),
    }
    return json.dumps(_fields(verdict, Verdict, but="situation") | plain)


def _fields(value: object, of: type[Finding | Verdict], but: str) -> dict[str, object]:
    return {field.name: getattr(value, field.name) for field in fields(of) if field.name != but}
