"""What runs in the dbt process. It imports dbt and the standard library, never rivers, pydantic or the kit.

`boot.py` loads `rivers_dbt` under another name, so the modules here and in `compat/` import each other relatively.
"""
