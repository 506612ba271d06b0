"""Here and not only in the metadata, which a checkout that runs from `PYTHONPATH` lacks."""

VERSION = "0.1.0"
