import functools

import rivers as rs
from onetl.connection import SparkLocalFS
from onetl.file import FileDFReader, FileDFWriter
from onetl.file.format import CSV
from onetl_site import fill, needs_spark, resource

import rivers_integration_kit as kit
from rivers_integration_kit.testing import PluginContract, Scenario

pytestmark = needs_spark


def copy_selected(folder, secret, context, onetl):
    files = SparkLocalFS(spark=onetl.spark)

    def number(frame):
        return frame.selectExpr(f"if(_c0 = '1', 1, raise_error('refused {secret}')) AS n")

    for name in sorted(context.output_selection):
        reader = FileDFReader(
            connection=files, format=CSV(), source_path=folder / "in" / name, options={"token": secret}
        )
        writer = FileDFWriter(connection=files, format=CSV(), target_path=folder / name)
        yield onetl.transfer(context, reader, writer, transform=number, output=name)


class TestOnetlContract(PluginContract):
    name = "onetl"
    module = "rivers_onetl"
    heavy_modules = ("pyspark", "py4j", "paramiko")

    def make_scenario(self, folder, secret):
        fill(folder, {"in/calm/a.csv": "1", "in/moody/a.csv": "1"})
        outputs = [rs.AssetDef("calm"), rs.AssetDef("moody")]
        return Scenario(
            assets=lambda **options: functools.partial(kit.multi_asset, outputs=outputs, **options),
            run=functools.partial(copy_selected, folder, secret),
            resource=resource(folder),
            steady="calm",
            fragile="moody",
            writes=lambda name: sum(len(part.read_text().split()) for part in (folder / name).glob("part-*")),
            sabotage=lambda: fill(folder, {"in/moody/a.csv": "one"}),
            repair=lambda: fill(folder, {"in/moody/a.csv": "1"}),
        )
