"""The real file connector sends a CSV file's values as they are."""

import contextlib
import json
import re

import pytest
from airbyte_connector_installs import installed
from dlt.pipeline.exceptions import PipelineStepFailed

import rivers_integration_kit as kit
from rivers_airbyte import AirbyteError, connector_source
from rivers_airbyte.connectors.text_files import TextFile, without_index


def load(site, text, **options):
    (file := site.folder / "ports.csv").write_text(text)
    config = {"dataset_name": "ports", "format": "csv", "url": str(file), "provider": {"storage": "local"}}
    site.pipeline.run(connector_source(installed("file"), config | {"reader_options": json.dumps(options)}))


@pytest.mark.slow
def test_a_leading_zero_is_refused_with_the_fix_and_then_arrives_beside_other_values_that_pandas_would_change(site):
    text = "zip,country,tons,open\n01234,NA,1.5,true\n99999,NO,NA,false\n,,7,true\n"
    with pytest.raises(PipelineStepFailed, match=r'calls zip a number.*\{"dtype": \{"zip": "str"\}\}'):
        load(site, text)
    load(site, text, dtype={"zip": "str"})
    found = site.sql("SELECT zip, country, tons, open FROM raw.ports ORDER BY zip")
    assert found == [("01234", "NA", 1.5, True), ("99999", "NO", None, False), (None, None, 7, True)]


@pytest.mark.slow
def test_a_file_without_a_header_is_read_as_exactly(site):
    load(site, "NA;1.234,5\nNO;0,25\n", header=None, sep=";", decimal=",", thousands=".")
    assert site.sql("SELECT _0, _1 FROM raw.ports ORDER BY 1") == [("NA", 1234.5), ("NO", 0.25)]


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("0", 0),
        ("-0.5", -0.5),
        (" 12 ", 12),
        ("1e3", 1000.0),
        ("+1.5", 1.5),
        ("n/k", "n/k"),
        ("007", None),
        ("+47", None),
    ],
)
def test_a_number_is_read_only_if_it_loses_nothing(text, value):
    file, row = TextFile([kit.Column("n", "double")]), {"n": text}
    file.configure({"format": "csv"})
    if value is None:
        with pytest.raises(AirbyteError, match="begins with 0 or"):
            file.restore(row)
    else:
        file.restore(row)
        assert (row["n"], type(row["n"])) == (value, type(value))


@pytest.mark.slow
def test_rows_that_are_longer_than_the_header_are_not_shifted_or_cut(site):
    with pytest.raises(PipelineStepFailed, match="Length of header or names does not match"):
        load(site, "name,tons\nBrest,1,5\nOban,2,25\n")
    load(site, "port,tons\nBrest,1,\nOban,2,\n", sep=",")
    assert site.sql("SELECT port, tons FROM raw.ports ORDER BY 1") == [("Brest", 1), ("Oban", 2)]


@pytest.mark.parametrize(
    ("names", "options", "fix"),
    [
        (["id;name"], {}, '{"sep": ";"}'),
        (["id\tname"], {}, '{"sep": "\\t"}'),
        (["sep=;"], {"sep": ";"}, '{"sep": ";", "skiprows": 1}'),
        (["sep=", "Unnamed: 1"], {}, '{"sep": ",", "skiprows": 1}'),
        (["Report", "Unnamed: 1"], {}, '{"skiprows": N}'),
        (["Report", "Unnamed: 1"], {"header": 0}, None),
        (["Unnamed: 0", "name"], {}, None),
        (["a;b"], {"sep": ","}, None),
    ],
)
def test_a_first_line_that_is_no_header_of_this_kind_is_refused_with_the_fix(names, options, fix):
    file = TextFile([kit.Column(name, "text") for name in names])
    with pytest.raises(AirbyteError, match=re.escape(fix)) if fix else contextlib.nullcontext():
        file.configure({"format": "csv", "reader_options": json.dumps(options)})
        file.restore(row := dict.fromkeys(names, "x"))
        assert row == dict.fromkeys(names, "x")


@pytest.mark.parametrize("options", [{"sep": ";"}, "{'sep': ';'}", "[]"])
def test_reader_options_that_are_not_the_text_of_an_object_are_named(options):
    with pytest.raises(AirbyteError, match="reader_options must be the text of a JSON object"):
        without_index({"format": "csv", "reader_options": options})
