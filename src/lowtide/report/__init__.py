"""Results as a table, a summary, one page that works offline, a drawing and a trace. Imports no torch."""
