"""What the tests of whole processes share. tests/conftest.py makes fixtures of it.

`paths` needs only the standard library, so that tests/deploy can use it without the client.
"""
