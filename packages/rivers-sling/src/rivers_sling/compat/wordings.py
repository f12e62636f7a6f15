"""What Sling says in its log, which is its only account of a run. Seen in 1.4.11, and read in its source to 1.5.24."""

import re

RECORD = re.compile(r'(?:[^{]* \| )?(\{"lvl":.*)')  # with threads, a line starts with its stream's name
START = re.compile(r"(?:\[\d+ / \d+\] running stream |Sling Replication \| .*? -> .*? \| )(.*)", re.DOTALL)
PART = re.compile(r" \(part-\d+\)$")
READING = "reading from source database"
STREAMING = ("streaming data", "writing to target file system")
DIRECT = "(direct insert)"
EMPTIED = ("truncated table", "created table")
POST_SQL = "executing post-sql"
NO_FILES = "no files found"
SUCCEEDED, FAILED = "execution succeeded", "execution failed"
ROWS = re.compile(
    r"(?:inserted|wrote) (?P<rows>\d+) rows(?: \[\S+ r/s\])?(?: (?:into|to) (?P<object>.*?))?"
    r"(?: in \d+ secs \[\S+ r/s\])?(?: \[(?P<size>[\d.]+) (?P<unit>[kMGTP]?)B\])?\s*"
)
NOTHING_WRITTEN = {
    re.compile(r"no data or records found in stream\. nothing to do", re.IGNORECASE): (
        "the source had no rows, so the target was left as it was"
    ),
    re.compile(r"no (new )?data (or records )?found in source (api )?stream"): "the source had no new rows",
    re.compile(r"no new files found"): "there are no new files",
    re.compile(r"skipping stream"): "a hook skipped the stream",
    re.compile(r"\d+ items pushed to queue"): "the endpoint only feeds other endpoints",
}
# It then goes on without the feature, and reports success.
UNLICENSED = re.compile(r"(?:invalid or missing token.* to enable|use the official release.* to use) (.*)")
SUMMARY = re.compile(r"Sling Replication Completed .*\| (\d+) Failures")

# The closing report, which is plain text.
REPORT, REPORT_TITLE = "fatal:", "~ failure running replication"
SECTION = re.compile(r"^-{27} (.*?) -{27}$", re.MULTILINE | re.DOTALL)
LOST_RACE = re.compile(r"create (schema|database) .*\n.*(exists|duplicate key|already an object)|database is locked")
NO_TABLE = re.compile(
    r"(does not|doesn't) exist|no such table|invalid object name|not.found|unknown.(table|database)|ORA-00942",
    re.IGNORECASE,
)
STAGING_WAS_EMPTY = re.compile(r"temp table but table count \(0\)|mismatch on the temp table .*: target count \(0\)")
NO_ROW_CHANGED = re.compile(
    r"For query =>\s*(insert into|drop table)|in temp table but|mismatch on the temp table"
    r"|writing dataflow to disk.*Execution interrupted",
    re.DOTALL,
)
FAILED_WHILE_STAGING = re.compile(
    r"could not insert into|temp table but|mismatch on the temp table|count for temp table|executing pre-sql"
)

# With this variable, Sling lists the columns of each query as the database's driver reports them.
TRACE = {"DEBUG": "TRACE"}
COLUMN = re.compile(
    r'database col => "(?P<name>.*)" native_type=(?P<type>.*) generic_type=(?P<kind>\S*) .*'
    r"precision=(?P<precision>-?\d+) scale=(?P<scale>-?\d+)",
    re.DOTALL,
)

# A rule for an API's spec that never applies. It logs each response's status, and the text of one that is an error or
# may hold a number too long for a float.
RESPONSE = "rivers-response:"
_IS_SHOWN = f'response.status >= 400 || regex_match(response.text, "{"[0-9.]" * 16}")'
SHOW_RESPONSE = {
    "action": "fail",
    "condition": f'log("{RESPONSE}" + response.status + " " + if({_IS_SHOWN}, response.text, "")) == ""',
}
# All that Sling says of a failed request when it writes a file.
NO_REASON = re.compile(r"context canceled|^Sling ended before")
ASKS_FOR_STATE = "Please use the SLING_STATE"

# Sling's own name for a DuckDB table's staging table, which users' `pre_sql` and `post_sql` may read.
DUCKDB_STAGING = "{}_sling_duckdb_tmp"

# How Sling tells a query that it must not put in a subquery.
PROCEDURE = re.compile(r"sling-procedural-sql|^(?:(?!select).)*declare(?:(?!select).)*cursor.*select", re.I | re.S)

# What Sling puts for `{stream_scanner}` in a query of CSV files, and DuckDB's options to take types from every row.
CSV_SCANNER = (
    "read_csv([{uris}], delim='{delimiter}', header={header}, max_line_size=2000000, parallel=true, quote='{quote}', "
    "escape='{escape}', nullstr='{null_if}'{filename_expr}, sample_size=-1, union_by_name=true)"
)
