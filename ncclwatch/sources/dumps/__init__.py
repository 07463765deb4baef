"""From torch's Flight Recorder dumps to a `Job`."""
