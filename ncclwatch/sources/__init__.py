"""One reader for each kind of evidence. Each yields a `Job`."""
