"""Node statistics, advice, snapshot diffs and the HTML reports."""
