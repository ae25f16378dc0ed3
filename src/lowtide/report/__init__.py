"""Results as a table, a summary and one page that works offline. Imports no torch and no solver."""
