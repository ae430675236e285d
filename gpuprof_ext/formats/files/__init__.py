"""Finding, opening and writing files, whatever they hold."""
