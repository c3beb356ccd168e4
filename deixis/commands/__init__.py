"""The subcommands of `deixis`.

`deixis.cli` imports every command module at start-up, so each imports torch and other slow libraries inside its
functions. A command function's docstring is its help text.
"""
