"""The commands. Each parses its arguments, calls the library and prints the result.

`app.py` imports every command module, so those import anything slow with `lazy import`.
"""
