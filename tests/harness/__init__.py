"""What the tests of whole processes share. tests/conftest.py makes fixtures of it.

`paths` and `processes` need only the standard library, so that tests/deploy can use them without
the client.
"""
