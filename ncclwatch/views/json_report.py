"""The verdict as one JSON object, with nothing folded or left out."""

import json
from dataclasses import asdict

from ncclwatch.model.verdict import Verdict


def render_json(verdict: Verdict) -> str:
    evidence = [
        vars(finding) | {"stack": [frame._asdict() for frame in finding.stack]}
        for finding in verdict.evidence
    ]
    plain = {
        "evidence": evidence,
        "stall": verdict.stall and asdict(verdict.stall),
        "path": verdict.path and str(verdict.path),
    }
    return json.dumps(vars(verdict) | plain)
