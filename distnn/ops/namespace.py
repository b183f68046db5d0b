"""The functions of `distnn` itself. `@op` fills this module; its stub is written by tools/write_stubs.py."""

__all__: list[str] = []
