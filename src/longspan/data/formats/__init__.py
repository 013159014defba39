"""From files to records. Nothing here knows what a record's keys mean, except to find a table's header."""
