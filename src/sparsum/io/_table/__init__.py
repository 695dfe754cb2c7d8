"""Tables with a row for each entry, as text or with typed columns."""
