"""One reader for each dataset format, and the parsing that they share."""
