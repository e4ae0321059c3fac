"""Sources of evidence other than a trace. Each gives a `Cell` of facts, which `diagnosis` then judges."""
