"""Everything that spends, destroys or reads on request. Keys and subcommands both come here.

Each action that needs consent comes as a pair: `confirm_x` says what would happen, and `x` does it.
"""
