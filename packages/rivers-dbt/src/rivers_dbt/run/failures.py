"""Finds the code of the nodes that failed, and the rows that failed a test."""

from collections.abc import Iterator, Mapping, Sequence

import rivers_integration_kit as kit
from rivers_dbt.compat.report_options import ReportOptions, shortened
from rivers_dbt.definition.dialects import dialect_of
from rivers_dbt.results.events import Compiled, DbtResult
from rivers_dbt.results.explanations import code_of, rows_of
from rivers_dbt.run.artifacts import is_of, read_artifact
from rivers_dbt.run.destination import target_of
from rivers_dbt.run.launch import Request
from rivers_dbt.run.warehouse import ask

_MOST_SAMPLED_TESTS = 20


def explain(
    failed: Sequence[DbtResult],
    compiled: Mapping[str, Compiled],
    invocation_id: str,
    request: Request,
    report: ReportOptions,
    masker: kit.Masker,
) -> Iterator[tuple[str, str]]:
    """Texts, each with its node's unique id. `compiled` is what our worker has sent."""
    if failed and request.executable:
        compiled = _from_manifest([result.unique_id for result in failed], invocation_id, request)
    known = [(result, compiled[result.unique_id]) for result in failed if result.unique_id in compiled]
    known = [(result, _to_show(result, code, request)) for result, code in known]
    tests = [(result, code.sql) for result, code in known if result.failures and code.sql and report.failing_rows]
    tests = tests[:_MOST_SAMPLED_TESTS]
    questions = [f"select * from (\n{sql}\n) failing limit {report.failing_rows}" for _, sql in tests]
    answers = dict(zip((result.unique_id for result, _ in tests), ask(request, masker, questions), strict=True))
    for result, code in known:
        texts = [code_of(result, code._replace(sql=shortened(code.sql)), with_sql=report.compiled_sql)]
        if answer := answers.get(result.unique_id):
            missing = f"Its failing rows could not be read: {answer.error}"
            texts.append(missing if answer.error else rows_of(answer.names, answer.rows, masker))
        yield result.unique_id, "\n".join(texts)


def _to_show(result: DbtResult, code: Compiled, request: Request) -> Compiled:
    """A singular test has the columns that its author chose."""
    if not (result.failures and code.sql and code.file.endswith((".yml", ".yaml"))):
        return code
    from rivers_dbt.results.failing_rows import with_whole_rows  # a run that passes must not pay for this import

    dialect = dialect_of(str(target_of(request.args, request.project_dir).settings.get("type")))
    return code._replace(sql=with_whole_rows(code.sql, dialect))


def _from_manifest(unique_ids: Sequence[str], invocation_id: str, request: Request) -> dict[str, Compiled]:
    """dbt writes it at its end, with the code of all that it has compiled."""
    manifest = read_artifact(request.target_path / "manifest.json")
    nodes = manifest["nodes"] if is_of(invocation_id, manifest) else {}
    return {
        key: Compiled(key, nodes[key]["original_file_path"], nodes[key].get("compiled_code") or "")
        for key in unique_ids
        if key in nodes
    }
