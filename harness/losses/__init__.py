"""The built-in losses, each family with its evaluation, export, panels and resume rules."""
