"""Values that Sling loses on the way, and the ordinary values that travel in their place.

The source's query puts the stand-in, and the target puts the real value back before the rows reach the table.
"""

_FAR = {"infinity": "98765-04-03", "-infinity": "98764-04-03"}
_FAR_INSTANT = {value: f"{day} 02:01:00+00" for value, day in _FAR.items()}

# By PostgreSQL's name of the type. Both are given as text, which PostgreSQL and DuckDB read alike.
STAND_INS = {
    "float8": {"NaN": "-7.389056098930651e+87"},
    "numeric": {value: f"-{'987654321' * 5}{n}" for n, value in enumerate(("NaN", "Infinity", "-Infinity"))},
    "date": _FAR,
    "timestamp": {value: instant.removesuffix("+00") for value, instant in _FAR_INSTANT.items()},
    "timestamptz": _FAR_INSTANT,
    "text": {"\\N": "backslash-N-4f0c1e7ab39d48d6a5f2"},  # Sling writes NULL as \N in the files that DuckDB reads
}

# These stand for a part of a text.
MARKS = {"CR": "cr-7d1b0c5e92af4e63", "end": "end-7d1b0c5e92af4e63"}
