"""The commands, one a file. `_sparsum_command` parses their arguments and reports their failures."""
