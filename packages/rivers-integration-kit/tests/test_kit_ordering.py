import pytest
import rivers as rs

import rivers_integration_kit as kit


def step(name, **deps):
    def body():
        yield

    outputs = [rs.AssetDef(output, deps=[*map(rs.AssetDef.dep, needs.split())]) for output, needs in deps.items()]
    return kit.multi_asset(body, outputs, name=name, how_to_split="Cut it.")


@rs.Asset
def cleaned(fetched): ...


def test_an_asset_between_two_outputs_of_one_step_is_refused():
    with pytest.raises(ValueError, match=r"cleaned comes after fetched and before sent.*step ferry.*Cut it\."):
        rs.CodeRepository(assets=[step("ferry", fetched="", sent="cleaned"), cleaned])


def test_two_steps_that_each_wait_for_the_other_are_refused():
    with pytest.raises(ValueError, match="tides comes after boats and before trips"):
        rs.CodeRepository([step("east", boats="", trips="tides"), step("west", tides="", fees="boats")])


def test_steps_in_a_row_run():
    steps = [step("first", fetched="", spare="fetched"), cleaned, step("last", sent="cleaned", filed="sent spare")]
    rs.CodeRepository(steps).validate()
    rs.CodeRepository([*steps, rs.Asset(dict, name="without_signature")])
