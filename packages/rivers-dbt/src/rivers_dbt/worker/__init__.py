"""What runs in the dbt process. It imports dbt and the standard library, never rivers, pydantic or the kit.

`boot.py` loads this package under another name, so its modules import each other relatively.
"""
