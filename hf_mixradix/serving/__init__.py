"""From raw texts or images to shortlists, decisions, metrics and a report."""
